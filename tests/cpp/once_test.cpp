#include <gmock/gmock.h>

#include <atomic>

#include "ranks.hpp"

namespace instep::test {
namespace {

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

}  // namespace
}  // namespace instep::test
