#include "instep/shard.hpp"

#include <gmock/gmock.h>

#include <algorithm>
#include <map>
#include <numeric>

#include "data/sample_order.hpp"
#include "ranks.hpp"
#include "shuffled.hpp"

namespace instep::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using Indices = std::vector<std::int64_t>;

Indices up_to(std::int64_t count) {
  Indices indices(static_cast<std::size_t>(count));
  std::iota(indices.begin(), indices.end(), 0);
  return indices;
}

TEST(Shard, SplitsSeventeenOverEightWithoutPadding) {
  Indices all;
  std::vector<std::size_t> lengths;
  for (int rank = 0; rank < 8; ++rank) {
    const Indices share = shard(17, rank, 8);
    all.insert(all.end(), share.begin(), share.end());
    lengths.push_back(share.size());
  }
  EXPECT_THAT(lengths, ElementsAre(3, 2, 2, 2, 2, 2, 2, 2));
  EXPECT_EQ(all, up_to(17));
}

TEST(Shard, LeavesSurplusRanksEmpty) {
  run_ranks(3, [](Group& group) {
    const Indices share = shard(group, 2);
    EXPECT_THAT(group.all_gather(std::span(share)),
                ElementsAre(ElementsAre(0), ElementsAre(1), IsEmpty()));
  });
}

TEST(Shard, KeepsKeysTogetherAndBalancesByCount) {
  run_ranks(2, [](Group& group) {
    const Indices keys{-5, 9, 9, 7, 9, 7, 9, 3};
    EXPECT_EQ(shard(group, keys), (group.rank() == 0 ? Indices{1, 2, 4, 6} : Indices{0, 3, 5, 7}));
  });
}

TEST(Shard, SharesByKeyDifferByAtMostTheLargestKey) {
  Indices keys = test::shuffled(1000, 1, 0);
  std::map<std::int64_t, std::size_t> counts;
  std::size_t largest = 0;
  for (std::int64_t& key : keys) {
    key = key * key % 97;
    largest = std::max(largest, ++counts[key]);
  }
  for (int size = 1; size < 9; ++size) {
    Indices all;
    std::vector<std::size_t> lengths;
    std::map<std::int64_t, int> owners;
    for (int rank = 0; rank < size; ++rank) {
      const Indices share = shard(keys, rank, size);
      for (const std::int64_t index : share) {
        EXPECT_EQ(owners.emplace(keys[static_cast<std::size_t>(index)], rank).first->second, rank);
        all.push_back(index);
      }
      lengths.push_back(share.size());
    }
    std::ranges::sort(all);
    EXPECT_EQ(all, up_to(1000));
    EXPECT_LE(std::ranges::max(lengths) - std::ranges::min(lengths), largest);
  }
}

TEST(Shard, RefusesBadArguments) {
  EXPECT_THROW(shard(-1, 0, 2), std::invalid_argument);
  EXPECT_THROW(shard(4, 2, 2), std::invalid_argument);
  EXPECT_THROW(shard(Indices{1}, 0, 0), std::invalid_argument);
}

TEST(SampleOrder, ShufflesReachEveryPermutationAboutEquallyOften) {
  std::map<Indices, int> seen;
  for (std::uint64_t epoch = 0; epoch < 6000; ++epoch) ++seen[test::shuffled(3, 0, epoch)];
  EXPECT_EQ(seen.size(), 6);
  for (const auto& [order, times] : seen) EXPECT_NEAR(times, 1000, 120);
  EXPECT_NE(test::shuffled(20, 0, 1), test::shuffled(20, 1, 0));
}

TEST(SampleOrder, InterleavesRanksInProportion) {
  EXPECT_THAT(detail::interleaved(Indices{0, 0, 0, 0, 1, 1}, 3), ElementsAre(0, 4, 1, 2, 5, 3));
}

}  // namespace
}  // namespace instep::test
