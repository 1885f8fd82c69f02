#include "instep/shard.hpp"

#include <numeric>
#include <stdexcept>
#include <string>

#include "data/sample_order.hpp"

namespace instep {
namespace {

void require_member(int rank, int size) {
  if (rank < 0 || rank >= size) {
    throw std::invalid_argument("shard: there is no rank " + std::to_string(rank) + " among " +
                                std::to_string(size));
  }
}

}  // namespace

std::vector<std::int64_t> shard(std::int64_t count, int rank, int size) {
  require_member(rank, size);
  if (count < 0) throw std::invalid_argument("shard: the count is " + std::to_string(count));
  const auto [first, end] = detail::even_share(count, rank, size);
  std::vector<std::int64_t> share(static_cast<std::size_t>(end - first));
  std::iota(share.begin(), share.end(), first);
  return share;
}

std::vector<std::int64_t> shard(std::span<const std::int64_t> keys, int rank, int size) {
  require_member(rank, size);
  std::vector<std::int64_t> share;
  for (std::int64_t index = 0; const std::int64_t owner : detail::ranks_by_key(keys, size)) {
    if (owner == rank) share.push_back(index);
    ++index;
  }
  return share;
}

}  // namespace instep
