#include "data/sample_order.hpp"

#include <algorithm>
#include <bit>
#include <numeric>
#include <queue>
#include <unordered_map>

namespace instep::detail {
namespace {

/// The SplitMix64 generator. The standard's distributions differ between libraries.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed) {}

  std::uint64_t next() {
    std::uint64_t bits = state_ += 0x9e3779b97f4a7c15U;
    bits = (bits ^ (bits >> 30U)) * 0xbf58476d1ce4e5b9U;
    bits = (bits ^ (bits >> 27U)) * 0x94d049bb133111ebU;
    return bits ^ (bits >> 31U);
  }

  std::uint64_t below(std::uint64_t limit) {
    const std::uint64_t mask = std::bit_ceil(limit) - 1;
    while (true) {
      if (const std::uint64_t drawn = next() & mask; drawn < limit) return drawn;
    }
  }

 private:
  std::uint64_t state_;
};

}  // namespace

std::pair<std::int64_t, std::int64_t> even_share(std::int64_t count, int rank, int size) {
  const auto start_of = [&](std::int64_t of) {
    return (of * (count / size)) + std::min(of, count % size);
  };
  return {start_of(rank), start_of(rank + 1)};
}

void shuffle(std::span<std::int64_t> order, std::uint64_t seed, std::uint64_t epoch) {
  // Mixed twice, so that seed 1 at epoch 0 has nothing in common with seed 0 at epoch 1.
  Random random(Random(Random(seed).next() + epoch).next());
  for (std::size_t left = order.size(); left > 1; --left) {
    std::swap(order[left - 1], order[random.below(left)]);
  }
}

std::vector<std::int64_t> ranks_by_key(std::span<const std::int64_t> keys, int size) {
  using Pair = std::pair<std::int64_t, std::int64_t>;
  std::unordered_map<std::int64_t, std::int64_t> counts;
  for (const std::int64_t key : keys) ++counts[key];
  std::vector<Pair> largest_first(counts.begin(), counts.end());
  std::ranges::sort(largest_first, {}, [](const Pair& of) { return Pair(-of.second, of.first); });

  std::priority_queue<Pair, std::vector<Pair>, std::greater<>> loads;
  for (int rank = 0; rank < size; ++rank) loads.emplace(0, rank);
  std::unordered_map<std::int64_t, std::int64_t> owners(counts.size());
  for (const auto& [key, count] : largest_first) {
    const auto [load, rank] = loads.top();
    loads.pop();
    loads.emplace(load + count, rank);
    owners[key] = rank;
  }

  std::vector<std::int64_t> ranks(keys.size());
  std::ranges::transform(keys, ranks.begin(), [&](std::int64_t key) { return owners[key]; });
  return ranks;
}

std::vector<std::int64_t> interleaved(std::span<const std::int64_t> ranks, int size) {
  std::vector<double> shares(static_cast<std::size_t>(size));
  for (const std::int64_t rank : ranks) ++shares.at(static_cast<std::size_t>(rank));
  std::vector<double> seen(shares.size());
  std::vector<double> progress(ranks.size());
  std::ranges::transform(ranks, progress.begin(), [&](std::int64_t rank) {
    const auto at = static_cast<std::size_t>(rank);
    return (seen[at]++ + 0.5) / shares[at];
  });
  std::vector<std::int64_t> order(ranks.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::int64_t index) {
    return std::pair(progress[static_cast<std::size_t>(index)], index);
  });
  return order;
}

}  // namespace instep::detail
