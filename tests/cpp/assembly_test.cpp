#include "data/assembly.hpp"

#include <gmock/gmock.h>

#include <deque>

#include "shuffled.hpp"

namespace instep::test {
namespace {

using detail::Assembly;
using testing::ElementsAre;
using testing::FieldsAre;
using enum Assembly::Verdict;

Assembly with_volumes(std::size_t ranks, std::size_t volumes, std::int64_t size) {
  Assembly assembly(ranks);
  for (std::size_t volume = 0; volume < volumes; ++volume) assembly.add_volume(size);
  return assembly;
}

TEST(Assembly, TakesARepeatedPieceOnceAlsoAfterItsVolumeIsWhole) {
  Assembly assembly = with_volumes(2, 1, 2);
  EXPECT_EQ(assembly.offer(0, 0, 1), taken);
  EXPECT_EQ(assembly.offer(1, 0, 1), repeated);
  EXPECT_EQ(assembly.offer(1, 0, 0), completes);
  EXPECT_EQ(assembly.offer(0, 0, 0), repeated);
  EXPECT_THROW(assembly.offer(0, 0, 2), std::out_of_range);
  EXPECT_TRUE(assembly.gaps().empty());
}

TEST(Assembly, OrdersPiecesAndNamesGaps) {
  Assembly assembly = with_volumes(1, 2, 4);
  const std::size_t unsized = assembly.add_volume(std::nullopt);
  for (const int index : {1, 0}) assembly.offer(0, 0, index);
  for (const int index : {5, 0, 1}) assembly.offer(0, unsized, index);
  EXPECT_THAT(assembly.order(unsized), ElementsAre(1, 2, 0));
  EXPECT_THAT(assembly.gaps(),
              ElementsAre(FieldsAre(0, 2, 2), FieldsAre(1, 0, 4), FieldsAre(unsized, 2, 3)));
}

TEST(Assembly, HoldsARankUntilTheOneThatLagsCatchesUp) {
  Assembly assembly = with_volumes(2, 3, 2);
  EXPECT_EQ(assembly.offer(0, 0, 0), taken);
  EXPECT_EQ(assembly.offer(0, 1, 0), taken);
  EXPECT_EQ(assembly.offer(0, 2, 0), held);
  EXPECT_EQ(assembly.offer(0, 2, 0), held);
  EXPECT_EQ(assembly.offer(1, 0, 1), completes);
  EXPECT_EQ(assembly.offer(0, 2, 0), taken);
}

TEST(Assembly, DoesNotHoldARankForOneThatWorksOnOtherVolumes) {
  Assembly assembly = with_volumes(2, 4, 2);
  for (const std::size_t volume : {0U, 1U}) assembly.offer(0, volume, 0);
  EXPECT_EQ(assembly.offer(0, 2, 0), held);
  for (const int index : {0, 1}) assembly.offer(1, 3, index);
  EXPECT_EQ(assembly.offer(0, 2, 0), taken);
}

TEST(Assembly, NeverHoldsAllRanksWhateverTheOrder) {
  constexpr std::int64_t size = 3;
  constexpr std::size_t volumes = 12;
  for (std::uint64_t seed = 0; seed < 300; ++seed) {
    const std::size_t ranks = 1 + (seed % 5);
    Assembly assembly = with_volumes(ranks, volumes, size);
    std::vector<std::deque<std::int64_t>> queues(ranks);
    for (std::size_t at = 0; const auto piece : test::shuffled(volumes * size, seed, 0)) {
      queues[at * at % ranks].push_back(piece);
      ++at;
    }
    for (bool moved = true; std::exchange(moved, false);) {
      for (std::size_t rank = 0; rank < ranks; ++rank) {
        if (queues[rank].empty()) assembly.finish(rank);
      }
      for (std::size_t rank = 0; rank < ranks; ++rank) {
        auto& queue = queues[rank];
        while (!queue.empty() && assembly.offer(rank, static_cast<std::size_t>(queue[0] / size),
                                                queue[0] % size) != held) {
          queue.pop_front();
          moved = true;
        }
      }
    }
    EXPECT_TRUE(assembly.gaps().empty()) << "seed " << seed;
  }
}

}  // namespace
}  // namespace instep::test
