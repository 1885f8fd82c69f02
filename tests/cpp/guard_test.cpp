// The guard's protocol, with flags in place of a backend.
#include "instep/detail/guard.hpp"

#include <gmock/gmock.h>

#include <bit>
#include <latch>
#include <numeric>
#include <random>
#include <thread>

#include "guard/tally.hpp"
#include "ranks.hpp"

namespace instep::test {
namespace {

using detail::Guard;
using detail::Operation;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

/// A call that finishes when the test, or the abort, says so.
class FlagTracker final : public detail::Tracker {
 public:
  explicit FlagTracker(std::shared_ptr<std::atomic<bool>> flag) : flag_(std::move(flag)) {}
  bool finished() override { return *flag_; }

 private:
  std::shared_ptr<std::atomic<bool>> flag_;
};

class GuardedRank {
 public:
  explicit GuardedRank(const Group& job)
      : guard_(Guard::start(job, [aborted = aborted_] { *aborted = true; })),
        everyone_(static_cast<std::size_t>(job.size())) {
    std::iota(everyone_.begin(), everyone_.end(), 0);
    world = new_group("default");
  }

  Guard* operator->() const { return guard_.get(); }
  [[nodiscard]] std::shared_ptr<detail::GuardedGroup> new_group(std::string name) const {
    return guard_->add_group(std::move(name), everyone_);
  }

  static detail::GuardedCall call(Operation operation, std::uint64_t count, int root = 0) {
    detail::GuardedCall made{.summary = {}, .count = count, .stream = 1, .site = {"train.py:7"}};
    made.summary.operation = operation;
    made.summary.root = root;
    made.summary.set_buffer({nullptr, count, DType::float32});
    return made;
  }

  /// On stream 1. Unless it `finishes` at once, it lasts until the abort.
  // NOLINTNEXTLINE(modernize-use-nodiscard): only a call that is awaited needs its ticket.
  Guard::Ticket launch(const std::shared_ptr<detail::GuardedGroup>& group, detail::GuardedCall made,
                       bool finishes) const {
    Guard::Ticket ticket = guard_->begin(group, std::move(made));
    guard_->watch(ticket,
                  std::make_shared<FlagTracker>(finishes ? std::make_shared<std::atomic<bool>>(true)
                                                         : aborted_),
                  1);
    return ticket;
  }

  /// As a read that is stuck on the device does.
  void read_until_aborted() const {
    while (!*aborted_) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    guard_->end_read();
  }

  std::shared_ptr<detail::GuardedGroup> world;

 private:
  std::shared_ptr<std::atomic<bool>> aborted_ = std::make_shared<std::atomic<bool>>(false);
  std::unique_ptr<Guard> guard_;
  std::vector<int> everyone_;
};

class GuardTest : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Hosts, GuardTest, testing::Values(1, 2, 3));

TEST_P(GuardTest, ThreadsThatRunFarAheadOnTheirOwnGroupsAllAgree) {
  std::latch others_have_made_theirs(4);
  run_ranks(dealt(3, GetParam()), [&](Group& job) {
    const GuardedRank rank(job);
    const auto program = [&](const std::shared_ptr<detail::GuardedGroup>& group, unsigned seed) {
      if (job.rank() == 2) others_have_made_theirs.wait();
      std::mt19937 random(seed);
      std::vector<Guard::Ticket> calls;
      for (int step = 0; step < 1500; ++step) {
        const auto operation = static_cast<Operation>(random() % 11);
        const std::uint64_t count = random() % 5;
        const auto root = static_cast<int>(random() % 3);
        if (operation < Operation::send) {
          calls.push_back(rank.launch(group, GuardedRank::call(operation, count, root), true));
          continue;
        }
        calls.push_back(rank.launch(
            group, GuardedRank::call(Operation::send, count, (job.rank() + root) % 3), true));
        calls.push_back(rank.launch(
            group, GuardedRank::call(Operation::receive, count, (job.rank() + 3 - root) % 3),
            true));
      }
      if (job.rank() != 2) others_have_made_theirs.count_down();
      for (const Guard::Ticket& call : calls) rank->await_agreement(call, [] { return false; });
      EXPECT_TRUE(std::ranges::all_of(calls, Guard::is_agreed));
    };
    const std::jthread second(program, rank.new_group("second"), 2);
    program(rank.world, 1);
  });
}

TEST(Guard, OfTwoRanksOnAHostThatDisagreeOneNeverLaunches) {
  for (int attempt = 0; attempt < 10; ++attempt) {
    std::atomic<int> ready = 0;
    std::atomic<int> launched = 0;
    run_ranks(2, [&](Group& job) {
      const GuardedRank rank(job);
      const auto error = thrown_by<MismatchError>([&] {
        for (++ready; ready < 2;) std::this_thread::yield();
        rank.launch(rank.world, GuardedRank::call(Operation::all_reduce, 4 + job.rank()), false);
        ++launched;
        rank.read_until_aborted();
      });
      EXPECT_THAT(error.what(), AllOf(HasSubstr("float32[4]"), HasSubstr("float32[5]")));
    });
    EXPECT_LT(launched, 2);
  }
}

TEST_P(GuardTest, AFinishedCallIsNotReadUntilEveryRankHasVouchedForIt) {
  run_ranks(dealt(3, GetParam()), [](Group& job) {
    const GuardedRank rank(job);
    if (job.rank() == 2) std::this_thread::sleep_for(std::chrono::milliseconds(100));
    const auto error = thrown_by<MismatchError>([&] {
      rank.launch(rank.world, GuardedRank::call(Operation::all_reduce, job.rank() == 2 ? 1 : 4),
                  true);
      rank->end_read();
    });
    EXPECT_THAT(error.ranks(), ElementsAre(2));
    EXPECT_THAT(error.what(), AllOf(HasSubstr("rank 0, rank 1"), HasSubstr("train.py:7")));
  });
}

TEST(Guard, RootsOnSeveralHostsThatDisagreeDoNotReadTheirOwnValues) {
  std::latch all_are_ready(3);
  run_ranks(dealt(3, 3), [&](Group& job) {
    const GuardedRank rank(job);
    all_are_ready.arrive_and_wait();
    const auto error = thrown_by<MismatchError>([&] {
      rank.launch(rank.world, GuardedRank::call(Operation::broadcast, 4, job.rank() / 2 * 2), true);
      rank->end_read();
    });
    EXPECT_THAT(error.ranks(), ElementsAre(2));
  });
}

TEST_P(GuardTest, ARootWhoseDataWasBufferedReadsBeforeItsPeersCall) {
  std::latch root_has_read(1);
  run_ranks(dealt(3, GetParam()), [&](Group& job) {
    const GuardedRank rank(job);
    if (job.rank() != 0) root_has_read.wait();
    const auto call = rank.launch(rank.world, GuardedRank::call(Operation::broadcast, 4), true);
    rank->end_read();
    if (job.rank() == 0) {
      EXPECT_FALSE(Guard::is_agreed(call));
      root_has_read.count_down();
    }
    rank->await_agreement(call, [] { return false; });
  });
}

TEST_P(GuardTest, ARankThatLeavesWithACallUnfinishedIsLost) {
  run_ranks(dealt(3, GetParam()), [](Group& job) {
    const GuardedRank rank(job);
    const auto call = rank.launch(rank.world, GuardedRank::call(Operation::barrier, 0), false);
    rank->await_agreement(call, [] { return false; });
    if (job.rank() == 1) return;
    EXPECT_THAT(thrown_by<PeerLostError>([&] { rank.read_until_aborted(); }).ranks(),
                ElementsAre(1));
  });
}

TEST_P(GuardTest, AStreamCycleThroughThreeGroupsIsADeadlock) {
  run_ranks(dealt(3, GetParam()), [](Group& job) {
    const GuardedRank rank(job);
    const int me = job.rank();
    for (const int first : {me, (me + 2) % 3}) {
      const auto pair = rank->add_group("pair " + std::to_string(first), {first, (first + 1) % 3});
      rank.launch(pair, GuardedRank::call(Operation::all_reduce, 1), false);
    }
    const auto error = thrown_by<DeadlockError>([&] { rank.read_until_aborted(); });
    EXPECT_THAT(error.ranks(), ElementsAre(0, 1, 2));
    EXPECT_THAT(error.what(), AllOf(HasSubstr("pair 0"), HasSubstr("pair 1"), HasSubstr("pair 2")));
  });
}

TEST(Guard, ATallyCountsEachRankOnceInLogarithmicSteps) {
  for (int size = 2; size <= 64; ++size) {
    std::vector<detail::Tally> tallies(static_cast<std::size_t>(size));
    const auto of = [&](int rank) -> detail::Tally& {
      return tallies[static_cast<std::size_t>(rank)];
    };
    const auto own = [](int rank) { return std::uint64_t{1} << static_cast<unsigned>(rank); };
    const int steps = 32 - std::countl_zero(static_cast<std::uint32_t>(size - 1));
    int packets = 0;
    const auto send = [&](int to, int step, std::uint64_t sum) {
      of(to).take(step, sum);
      ++packets;
    };
    for (int turn = 0; turn <= steps; ++turn) {
      for (int rank = 0; rank < size; ++rank) of(rank).advance({rank, size}, own(rank), send);
    }
    EXPECT_EQ(packets, size * steps);
    for (int rank = 0; rank < size; ++rank) {
      EXPECT_EQ(std::popcount(of(rank).sum(own(rank))), size);
    }
  }
}

TEST(Guard, RanksThatTallyAgreeThoughTheRootHasLeft) {
  std::latch root_has_left(1);
  run_ranks(dealt(6, 4), [&](Group& job) {
    const GuardedRank rank(job);
    if (job.rank() != 0) root_has_left.wait();
    const auto call = rank.launch(rank.world, GuardedRank::call(Operation::broadcast, 4), true);
    if (job.rank() == 0) {
      rank->close();
      root_has_left.count_down();
    }
    rank->await_agreement(call, [] { return false; });
    EXPECT_EQ(Guard::is_agreed(call), job.rank() != 0);
  });
}

TEST(Guard, ATallyOfManyCallsFindsTheOneThatDiffers) {
  run_ranks(dealt(7, 5), [](Group& job) {
    const GuardedRank rank(job);
    const auto error = thrown_by<MismatchError>([&] {
      for (std::uint64_t step = 0; step < 300; ++step) {
        const std::uint64_t count = step == 200 && job.rank() == 3 ? 1 : step;
        rank.launch(rank.world, GuardedRank::call(Operation::all_reduce, count), true);
      }
      rank->end_read();
    });
    EXPECT_THAT(error.ranks(), ElementsAre(3));
    EXPECT_THAT(error.what(), HasSubstr("at call 201"));
  });
}

TEST(Guard, AGroupMustHoldThisRank) {
  run_ranks(2, [](Group& job) {
    const GuardedRank rank(job);
    EXPECT_THROW(rank->add_group("other", {1 - job.rank()}), std::invalid_argument);
    EXPECT_THROW(rank->add_group("wide", {0, 1, 2}), std::invalid_argument);
  });
}

}  // namespace
}  // namespace instep::test
