#include <gmock/gmock.h>

#include <atomic>

#include "coordination/counter.hpp"
#include "ranks.hpp"

namespace instep::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

TEST(Once, RunsOnOneRankAndReturnsOnAll) {
  std::atomic<int> runs = 0;
  run_ranks(3, [&](Group& group) {
    once(group, [&] { ++runs; });
    EXPECT_EQ(once(group, [&] { return 2.5 + group.rank(); }), 2.5);
    EXPECT_EQ(once(group, [&] { return std::string(100'000, 'x'); }), std::string(100'000, 'x'));
  });
  EXPECT_EQ(runs, 1);
}

TEST(Once, PassesAFailureOnAndLeavesTheGroupUsable) {
  run_ranks(2, [](Group& group) {
    const auto fail = [&] { once(group, []() -> int { throw std::range_error("no disk"); }); };
    if (group.rank() == 0) {
      EXPECT_THROW(fail(), std::range_error);
    } else {
      const auto error = thrown_by<RemoteError>(fail);
      EXPECT_THAT(error.what(), HasSubstr("no disk"));
      EXPECT_THAT(error.ranks(), ElementsAre(0));
    }
    EXPECT_EQ(once(group, [] { return 7; }), 7);
  });
}

TEST(WorkQueue, HandsOutEachItemOnceAlsoWhenItsCountersAreReused) {
  for (const int hosts : {1, 2}) {
    std::vector<std::atomic<int>> taken(50);
    constexpr int queues = 70;
    run_ranks(dealt(3, hosts), [&](Group& group) {
      for (int round = 0; round < queues; ++round) {
        detail::WorkQueue queue(group, std::ssize(taken), round % group.size(), {});
        while (const auto item = queue.next()) ++taken[static_cast<std::size_t>(*item)];
        group.barrier();
      }
    });
    EXPECT_THAT(std::vector<int>(taken.begin(), taken.end()), Each(queues));
  }
}

}  // namespace
}  // namespace instep::test
