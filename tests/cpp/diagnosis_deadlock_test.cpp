// Finding a deadlock in the ranks' reports, with no ranks running.
#include <gmock/gmock.h>

#include <random>

#include "diagnosis/deadlock.hpp"
#include "rank_reports.hpp"

namespace instep::detail {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::Not;
using Kind = Failure::Kind;

/// From each rank's waits.
Reports reports_of(const std::vector<std::vector<WaitReport>>& waits) {
  Reports reports;
  for (int rank = 0; const auto& own : waits) {
    Report& report = reports[process_of(rank)];
    report.identity = identity_of(rank++);
    report.waits = own;
  }
  return reports;
}

std::vector<int> cycle_in(const Reports& reports, int rank = 0) {
  const auto found = find_deadlock(reports, process_of(rank));
  return found ? found->cycle : std::vector<int>();
}

TEST(FindDeadlock, ARankThatRunsOrHasNoReportEndsAChain) {
  EXPECT_FALSE(find_deadlock({}, process_of(0)));
  EXPECT_THAT(cycle_in(reports_of({{wait_for({1})}, {wait_for({2})}, {}})), IsEmpty());
  EXPECT_THAT(cycle_in(reports_of({{wait_for({1})}, {wait_for({2})}})), IsEmpty());
  EXPECT_THAT(cycle_in(reports_of({{wait_for({1})}, {wait_for({})}})), IsEmpty());
}

TEST(FindDeadlock, WhatTheNetworkHoldsBackMayEndACycle) {
  Reports reports = reports_of({{wait_for({1})}, {wait_for({0})}});
  reports[process_of(1)].is_lagging = true;
  EXPECT_THAT(cycle_in(reports), IsEmpty());
}

TEST(FindDeadlock, ARankMayWaitForItself) {
  EXPECT_THAT(cycle_in(reports_of({{wait_for({0})}})), ElementsAre(0));
}

TEST(FindDeadlock, OneRunningRankEndsAWaitForAnyButNotAWaitForAll) {
  EXPECT_THAT(cycle_in(reports_of({{wait_for_any({1, 2})}, {wait_for({0})}, {}})), IsEmpty());
  EXPECT_THAT(cycle_in(reports_of({{wait_for({1, 2})}, {wait_for({0})}, {}})), ElementsAre(0, 1));
}

TEST(FindDeadlock, OnlyWaitsThatHoldUpTheUserCount) {
  const auto cycle_with = [](const std::vector<WaitReport>& waits) {
    return cycle_in(reports_of({{wait_for({1})}, waits}));
  };
  EXPECT_THAT(cycle_with({wait_for({0}, WaitMode::background)}), IsEmpty());
  EXPECT_THAT(cycle_with({wait_for({0}, WaitMode::presumed)}), ElementsAre(0, 1));
  EXPECT_THAT(cycle_with({wait_for({0}), wait_for({2}, WaitMode::background)}), ElementsAre(0, 1));
  EXPECT_THAT(cycle_with({wait_for({0}), wait_for({2})}), IsEmpty());
}

TEST(FindDeadlock, AFreeThreadOnTheCycleMakesItUncertain) {
  Reports reports = reports_of({{wait_for({1})}, {wait_for({0})}, {wait_for({0})}});
  reports.at(process_of(2)).has_free_thread = true;
  EXPECT_TRUE(find_deadlock(reports, process_of(0)).value().certain);
  reports.at(process_of(1)).has_free_thread = true;
  EXPECT_FALSE(find_deadlock(reports, process_of(0)).value().certain);
}

TEST(FindDeadlock, TheMessageShowsTheWayToTheCycleAndBlamesOnlyTheCycle) {
  WaitReport in_pair = wait_for_any({1});
  in_pair.group = 6;
  in_pair.group_name = "pair";
  in_pair.site = "train.py:4";
  const Reports reports =
      reports_of({{wait_for_any({1, 2})}, {wait_for({2, 4})}, {in_pair}, {wait_for({0})}, {}});
  const Failure failure = find_deadlock(reports, process_of(0)).value().explain();
  EXPECT_EQ(failure.kind, Kind::deadlock);
  EXPECT_THAT(failure.ranks, ElementsAre(1, 2));
  EXPECT_THAT(failure.groups, testing::AllOf(testing::Contains(5), testing::Contains(6)));
  EXPECT_EQ(failure.message, R"(ranks wait for each other in a cycle
  rank 0   waits for one of rank 1, rank 2   in recv() of group "default"
  rank 1   waits for rank 2, rank 4          in barrier() of group "default"
  rank 2   waits for rank 1                  in recv() of group "pair"         train.py:4
Make these calls in the same order on every rank, or one of them asynchronous.)");
}

TEST(FindDeadlock, IsConfirmedOnceEveryRankHasLookedTwiceMoreInTheSameWait) {
  const auto seen = [](std::uint64_t beat, std::uint64_t serial = 0, std::uint64_t stage = 0) {
    Reports reports = reports_of({{wait_for({1})}, {wait_for({0})}});
    reports.at(process_of(0)).waits[0].beat = beat * 10;
    WaitReport& wait = reports.at(process_of(1)).waits[0];
    wait.beat = beat;
    wait.serial = serial;
    wait.stage = stage;
    return find_deadlock(reports, process_of(0)).value();
  };
  EXPECT_TRUE(seen(4).has_waits_of(seen(3)));
  EXPECT_FALSE(seen(4).confirms(seen(3)));
  EXPECT_TRUE(seen(5).confirms(seen(3)));
  const Deadlock with_another_rank =
      find_deadlock(reports_of({{wait_for({2})}, {}, {wait_for({0})}}), process_of(0)).value();
  for (const Deadlock& other : {seen(9, 1, 0), seen(9, 0, 1), with_another_rank}) {
    EXPECT_FALSE(other.has_waits_of(seen(3)));
    EXPECT_FALSE(other.confirms(seen(3)));
  }
}

/// By the definition: a set of ranks is stuck if no wait of a member can end without a member.
class DeadlockReference {
 public:
  static constexpr int size = 6;
  using Set = unsigned;

  explicit DeadlockReference(Reports reports) : reports_(std::move(reports)) {}

  static bool has(Set set, int rank) { return ((set >> rank) & 1U) != 0; }

  [[nodiscard]] Set stuck(bool free_threads_help) const {
    Set all = 0;
    for (Set set = 0; set < 1U << size; ++set) {
      const auto stays = [&](int rank) {
        return !has(set, rank) || is_held_by(set, rank, free_threads_help);
      };
      if (std::ranges::all_of(first_ranks(size), stays)) all |= set;
    }
    return all;
  }

  /// The members of `within` that `from` waits for, directly or through other members.
  [[nodiscard]] Set reached(int from, Set within) const {
    Set set = 0;
    for (int step = 0; step < size * size; ++step) {
      const int rank = step % size;
      if (rank != from && !has(set, rank)) continue;
      for (const WaitReport& wait : waits_of(rank)) set |= awaited(wait) & within;
    }
    return set;
  }

 private:
  static Set awaited(const WaitReport& wait) {
    Set set = 0;
    for (const Identity& peer : wait.awaited) set |= 1U << peer.job_rank;
    return set;
  }

  [[nodiscard]] std::vector<WaitReport> waits_of(int rank) const {
    if (!reports_.contains(process_of(rank))) return {};
    auto waits = reports_.at(process_of(rank)).waits;
    std::erase_if(waits, [](const auto& wait) { return wait.mode == WaitMode::background; });
    return waits;
  }

  [[nodiscard]] bool is_held_by(Set set, int rank, bool free_threads_help) const {
    const auto waits = waits_of(rank);
    if (waits.empty() || (free_threads_help && reports_.at(process_of(rank)).has_free_thread)) {
      return false;
    }
    return std::ranges::all_of(waits, [&](const WaitReport& wait) {
      return (awaited(wait) & set) != 0 && (!wait.any || (awaited(wait) & ~set) == 0);
    });
  }

  Reports reports_;
};

Reports random_reports(std::mt19937& random) {
  const auto one_in = [&](unsigned chances) { return random() % chances == 0; };
  std::vector<std::vector<WaitReport>> waits(DeadlockReference::size);
  for (auto& own : waits) {
    while (own.empty() ? !one_in(10) : one_in(4)) {
      std::vector<int> ranks = first_ranks(DeadlockReference::size);
      std::erase_if(ranks, [&](int) { return !one_in(3); });
      own.push_back(one_in(3) ? wait_for_any(ranks) : wait_for(ranks));
      if (one_in(5)) own.back().mode = one_in(2) ? WaitMode::background : WaitMode::presumed;
    }
  }
  Reports reports = reports_of(waits);
  for (auto& [process, report] : reports) report.has_free_thread = one_in(5);
  std::erase_if(reports, [&](const auto&) { return one_in(20); });
  return reports;
}

TEST(FindDeadlock, AgreesWithTheDefinitionOnRandomWaits) {
  using Reference = DeadlockReference;
  std::map<std::optional<bool>, int> verdicts;
  for (unsigned seed = 0; seed < 500; ++seed) {
    std::mt19937 random(seed);
    const Reports reports = random_reports(random);
    const Reference reference(reports);
    const Reference::Set surely = reference.stuck(true);
    const Reference::Set perhaps = reference.stuck(false);
    for (const int rank : first_ranks(Reference::size)) {
      SCOPED_TRACE("seed " + std::to_string(seed) + ", rank " + std::to_string(rank));
      const auto found = find_deadlock(reports, process_of(rank));
      ++verdicts[found ? std::optional(found->certain) : std::nullopt];
      ASSERT_EQ(found.has_value(), Reference::has(perhaps, rank));
      if (!found) continue;
      ASSERT_EQ(found->certain, Reference::has(surely, rank));

      const Reference::Set stuck = found->certain ? surely : perhaps;
      const Reference::Set reached = reference.reached(rank, stuck);
      std::vector<int> involved = first_ranks(Reference::size);
      std::erase_if(involved,
                    [&](int each) { return each != rank && !Reference::has(reached, each); });
      std::vector<int> listed;
      for (const Report& report : found->stuck) listed.push_back(report.identity.job_rank);
      ASSERT_EQ(listed, involved);
      std::erase_if(involved, [&](int each) {
        return !Reference::has(reference.reached(each, stuck), each);
      });
      ASSERT_EQ(found->cycle, involved);
      ASSERT_THAT(found->cycle, Not(IsEmpty()));
    }
  }
  EXPECT_THAT(verdicts, testing::AllOf(testing::SizeIs(3),
                                       testing::Each(testing::Pair(testing::_, testing::Gt(200)))));
}

}  // namespace
}  // namespace instep::detail
