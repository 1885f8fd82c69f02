// The order in which a pass visits samples. Saved Loader states depend on every detail of it.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace instep::detail {

/// A permutation of the numbers below `count`, the same with every compiler and library.
std::vector<std::int64_t> shuffled(std::size_t count, std::uint64_t seed, std::uint64_t epoch);

/// The rank that `shard` gives each index of `keys`. A key's rank does not depend on their order.
std::vector<std::int64_t> ranks_by_key(std::span<const std::int64_t> keys, int size);

/// A permutation of the indices of `ranks` that keeps each rank's own in order, and spreads them
/// evenly, so that any stretch of it holds work for all in proportion to their shares.
std::vector<std::int64_t> interleaved(std::span<const std::int64_t> ranks, int size);

}  // namespace instep::detail
