// A seeded permutation.
#pragma once

#include <numeric>

#include "data/sample_order.hpp"

namespace instep::test {

inline std::vector<std::int64_t> shuffled(std::size_t count, std::uint64_t seed,
                                          std::uint64_t epoch) {
  std::vector<std::int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  detail::shuffle(order, seed, epoch);
  return order;
}

}  // namespace instep::test
