// Exact shares of a dataset: each index goes to one rank, with no padding and no dropping.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "instep/group.hpp"

namespace instep {

/// The run of the indices below `count` that falls to `rank` of `size`, ascending. Runs follow each
/// other in rank order, and the first `count % size` are longer by one.
///
/// All forms are local. A negative count or a rank outside the size throws std::invalid_argument.
std::vector<std::int64_t> shard(std::int64_t count, int rank, int size);

/// The indices into `keys` that fall to `rank` of `size`, ascending. Equal keys stay on one rank:
/// from the most frequent key down, each goes to the rank that has the fewest indices so far.
std::vector<std::int64_t> shard(std::span<const std::int64_t> keys, int rank, int size);

/// This rank's share. Local, so every rank must pass the same `count` or `keys`.
inline std::vector<std::int64_t> shard(const Group& group, std::int64_t count) {
  return shard(count, group.rank(), group.size());
}
/// The same, by `keys`.
inline std::vector<std::int64_t> shard(const Group& group, std::span<const std::int64_t> keys) {
  return shard(keys, group.rank(), group.size());
}

}  // namespace instep
