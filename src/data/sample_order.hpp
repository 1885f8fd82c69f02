// The order in which a pass visits samples. Saved Loader states depend on every detail of it.
#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

namespace instep::detail {

/// Where a rank's consecutive run of `count` items begins and ends. The longer runs come first.
std::pair<std::int64_t, std::int64_t> even_share(std::int64_t count, int rank, int size);

/// Permutes `order`, in the same way with every compiler and library.
void shuffle(std::span<std::int64_t> order, std::uint64_t seed, std::uint64_t epoch);

/// The rank that `shard` gives each index of `keys`. A key's rank does not depend on their order.
std::vector<std::int64_t> ranks_by_key(std::span<const std::int64_t> keys, int size);

/// A permutation of the indices of `ranks` that keeps each rank's own in order, and spreads them
/// evenly, so that any stretch of it holds work for all in proportion to their shares.
std::vector<std::int64_t> interleaved(std::span<const std::int64_t> ranks, int size);

}  // namespace instep::detail
