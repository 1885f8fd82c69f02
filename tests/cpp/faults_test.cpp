// Ranks that disagree, leave, are late or wait for each other, on one host and across two.
#include <gmock/gmock.h>

#include <latch>
#include <thread>

#include "ranks.hpp"

namespace instep::test {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

class Faults : public testing::TestWithParam<int> {
 protected:
  static void run(int ranks, const std::function<void(Group&)>& body) {
    run_ranks(dealt(ranks, GetParam()), body);
  }

  /// Rank 2 is the odd one. No rank's data may change.
  template <class Call>
  static void expect_mismatch(Call call, const std::string& fact) {
    run(3, [&](Group& group) {
      std::vector<float> data(24, 1);
      const auto error =
          thrown_by<MismatchError>([&] { call(group, std::span(data), group.rank() == 2); });
      EXPECT_THAT(error.what(), AllOf(HasSubstr(fact), HasSubstr("faults_test.cpp:")));
      EXPECT_THAT(error.ranks(), ElementsAre(2));
      EXPECT_THAT(data, Each(1));
      EXPECT_STREQ(thrown_by<MismatchError>([&] { group.barrier(); }).what(), error.what());
      EXPECT_THROW(group.send(std::span(data), 0), MismatchError);
    });
  }
};

INSTANTIATE_TEST_SUITE_P(Hosts, Faults, testing::Values(1, 2));

TEST_P(Faults, EveryKindOfMismatchIsNamedBeforeAnyOutput) {
  using Data = std::span<float>;
  expect_mismatch([](Group& g, Data d, bool odd) { odd ? g.barrier() : g.all_reduce(d, Op::sum); },
                  "fewer batches");
  expect_mismatch([](Group& g, Data d, bool odd) { g.all_reduce(d, odd ? Op::max : Op::sum); },
                  "all_reduce(max, float32[24])");
  expect_mismatch(
      [](Group& g, Data d, bool odd) { g.all_reduce_async(d.first(odd ? 0 : 24), Op::sum).wait(); },
      "float32[0]");
  expect_mismatch([](Group& g, Data d, bool odd) { g.broadcast(d, odd ? 1 : 0); }, "root=1");
  expect_mismatch(
      [](Group& g, Data d, bool odd) {
        g.all_reduce({d.data(), d.size(), odd ? DType::int32 : DType::float32}, Op::sum);
      },
      "int32[24]");
  expect_mismatch(
      [](Group& g, Data d, bool odd) {
        const std::array<std::int64_t, 2> shape{odd ? 6 : 4, odd ? 4 : 6};
        g.all_reduce({d.data(), d.size(), DType::float32, shape}, Op::sum);
      },
      "float32[6, 4]");
  expect_mismatch([](Group& g, Data d, bool odd) { g.gather(d.last(odd ? 5 : 4), d.first(12), 0); },
                  "rank 2 sends float32[5] to rank 0, which expects float32[4]");
  expect_mismatch(
      [](Group& g, Data d, bool odd) {
        const std::array<std::size_t, 3> counts{odd ? 3U : 2U, 2, 2};
        g.all_to_all(ConstBlocks(d.last(odd ? 7 : 6), counts), d.first(6));
      },
      "rank 2 sends float32[3] to rank 0");
}

TEST_P(Faults, DimensionsOfSizeOneDoNotCount) {
  run(2, [](Group& group) {
    std::vector<int> data(6, 1);
    const auto shape =
        group.rank() == 0 ? std::vector<std::int64_t>{1, 6, 1} : std::vector<std::int64_t>{};
    group.all_reduce({data.data(), data.size(), DType::int32, shape}, Op::sum);
    EXPECT_THAT(data, Each(2));
  });
}

TEST_P(Faults, TwoRanksThatDisagreeDoNotWaitForAThird) {
  std::latch raised(2);
  run(3, [&](Group& group) {
    int value = 0;
    if (group.rank() == 1) raised.wait();
    const auto error =
        thrown_by<MismatchError>([&] { group.broadcast(std::span(&value, 1), group.rank()); });
    EXPECT_THAT(error.what(), AllOf(HasSubstr("root=0"), HasSubstr("root=2")));
    // On another host, the late rank may find the mismatch itself before it hears their verdict.
    if (group.rank() == 1 && GetParam() > 1) return;
    EXPECT_THAT(error.what(), HasSubstr("rank 1   has not arrived"));
    if (group.rank() != 1) raised.count_down();
  });
}

TEST_P(Faults, AMessageOfAnotherSizeNamesBothEnds) {
  run(2, [](Group& group) {
    std::vector<float> data(group.rank() == 0 ? 100'000 : 7, 1);
    const auto error = thrown_by<MismatchError>([&] {
      if (group.rank() == 0) group.send(std::span(data), 1);
      if (group.rank() == 1) group.receive(std::span(data), 0);
    });
    EXPECT_THAT(error.what(),
                AllOf(HasSubstr("send(float32[100000]"), HasSubstr("recv(float32[7]")));
  });
}

TEST_P(Faults, ASmallMessageOfAnotherTypeIsRefusedWhenItHasArrivedFirst) {
  run(2, [](Group& group) {
    int whole = 3;
    float real = 0;
    if (group.rank() == 0) group.send(std::span(&whole, 1), 1);
    EXPECT_THROW(
        {
          group.barrier();
          if (group.rank() == 1) group.receive(std::span(&real, 1), 0);
          group.barrier();
        },
        MismatchError);
    EXPECT_EQ(real, 0);
  });
}

TEST_P(Faults, ARankThatLeavesEndsTheCollectivesButNotTheOthersMessages) {
  run(3, [](Group& group) {
    int value = group.rank() + 10;
    if (group.rank() == 0) return group.send(std::span(&value, 1), 1);
    EXPECT_THAT(thrown_by<PeerLostError>([&] { group.barrier(); }).ranks(), ElementsAre(0));
    if (group.rank() == 1) {
      group.receive(std::span(&value, 1), 0);  // Sent before it left.
      EXPECT_THROW(group.receive(std::span(&value, 1), 0), PeerLostError);
      return group.send(std::span(&value, 1), 2);
    }
    EXPECT_EQ(group.receive(std::span(&value, 1), any_source), 1);
    EXPECT_EQ(value, 10);
    EXPECT_THAT(
        thrown_by<PeerLostError>([&] { group.receive(std::span(&value, 1), any_source); }).ranks(),
        ElementsAre(0, 1));
  });
}

TEST_P(Faults, ATimeoutNamesTheLateRankWhoThenLearnsOfIt) {
  std::latch raised(2);
  run(3, [&](Group& group) {
    group.barrier();
    if (group.rank() == 1) raised.wait();
    const auto error = thrown_by<TimeoutError>([&] {
      group.barrier(CallOptions().with_timeout(500ms));
      group.barrier();  // Across hosts, the late rank may pass the first before it hears.
    });
    EXPECT_THAT(error.ranks(), ElementsAre(1));
    EXPECT_THAT(error.what(), HasSubstr("its last call, barrier()"));
    if (group.rank() != 1) raised.count_down();
  });
}

TEST_P(Faults, ACycleThroughMessagesAndACollectiveIsPrinted) {
  run(3, [](Group& group) {
    int value = 0;
    const auto error = thrown_by<DeadlockError>([&] {
      if (group.rank() == 0) group.receive(std::span(&value, 1), any_source);
      if (group.rank() == 1) group.receive_async(std::span(&value, 1), 2).wait();
      if (group.rank() == 2) group.barrier_async().wait();
    });
    EXPECT_THAT(error.what(),
                AllOf(HasSubstr("waits for one of rank 1, rank 2"), HasSubstr("in barrier()")));
    EXPECT_THAT(error.ranks(), ElementsAre(0, 1, 2));
  });
}

TEST_P(Faults, ACycleThatALostSenderLeftBehindNamesIt) {
  run(3, [](Group& group) {
    int value = 0;
    if (group.rank() == 2) return;
    EXPECT_THAT(
        thrown_by<DeadlockError>([&] { group.receive(std::span(&value, 1), any_source); }).what(),
        HasSubstr("(gone: rank 2)"));
  });
}

TEST_P(Faults, WaitsThatARunningRankCanEndAreNoDeadlock) {
  run(3, [](Group& group) {
    int value = group.rank();
    int other = -1;
    if (group.rank() == 0) {  // Waits for 1, which waits for it, or for 2, which is only slow.
      group.receive(std::span(&value, 1), any_source);
      group.send(std::span(&value, 1), 1);
      group.send(std::span(&value, 1), 2);
    } else if (group.rank() == 1) {
      group.receive(std::span(&value, 1), 0);
    } else {
      const Work pending = group.receive_async(std::span(&other, 1), 0);
      std::this_thread::sleep_for(2500ms);
      group.send(std::span(&value, 1), 0);
    }
    EXPECT_EQ(value, 2);
  });
}

TEST_P(Faults, AnotherThreadThatUsesInstepMayStillBreakACycle) {
  testing::internal::CaptureStderr();
  run(2, [](Group& group) {
    int value = 0;
    int ignored = 0;
    std::jthread helper;
    if (group.rank() == 0) {
      helper = std::jthread([&] {
        group.send(std::span(&ignored, 1), 1, 5);
        std::this_thread::sleep_for(3500ms);
        group.send(std::span(&ignored, 1), 1);
      });
    }
    group.receive(std::span(&value, 1), 1 - group.rank());
    if (group.rank() == 1) group.send(std::span(&value, 1), 0);
  });
  EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr("Another thread could still"));
}

TEST(Deadlock, ACycleThroughThreeGroupsReachesEveryRank) {
  run_ranks(3, [](Group& world) {
    const std::array pairs{world.subgroup({0, 1}), world.subgroup({1, 2}), world.subgroup({2, 0})};
    Group mine = pairs[static_cast<std::size_t>(world.rank())].value();
    EXPECT_THAT(thrown_by<DeadlockError>([&] { mine.barrier(); }).what(),
                HasSubstr("\"default[2, 0]\""));
  });
}

TEST(Delay, OneRankReportsItEverMoreRarely) {
  const Setting soon("INSTEP_REPORT_AFTER", "0.5");
  testing::internal::CaptureStderr();
  run_ranks(3, [](Group& group) {
    if (group.rank() == 0) std::this_thread::sleep_for(1800ms);
    group.barrier();
  });
  const std::string printed = testing::internal::GetCapturedStderr();
  EXPECT_THAT(printed,
              testing::ContainsRegex("^instep: rank 1 has waited .* for rank 0 in barrier"));
  EXPECT_THAT(printed, testing::Not(HasSubstr("rank 2 has waited")));
  EXPECT_LE(std::ranges::count(printed, '\n'), 6);  // Two lines each at 0.5, 1 and perhaps 2 s.
}

}  // namespace
}  // namespace instep::test
