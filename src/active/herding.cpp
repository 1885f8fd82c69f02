#include "active/herding.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <queue>
#include <stdexcept>

namespace instep::detail {
namespace {

/// The kernel's squared width, as a share of the mean squared distance.
constexpr double relative_width = 0.2;

struct Gain {
  double value;
  std::size_t index;
  std::size_t picks;  ///< How many there were when it was computed.

  bool operator<(const Gain& other) const {
    return value < other.value || (value == other.value && index > other.index);
  }
};

}  // namespace

std::vector<std::size_t> pick_by_herding(std::span<double> squares, std::span<const double> nearest,
                                         std::span<const double> weights, std::size_t count) {
  const std::size_t size = weights.size();
  if (squares.size() != size * size || nearest.size() != size) {
    throw std::invalid_argument("there must be a row of distances for each weight");
  }
  if (size == 0) return {};
  const double mean =
      std::accumulate(squares.begin(), squares.end(), 0.0) / static_cast<double>(squares.size());
  const double width = std::max(relative_width * mean, std::numeric_limits<double>::min());
  const auto likeness = [width](double square) { return std::exp(-square / width); };
  std::ranges::transform(squares, squares.begin(), likeness);
  std::vector<double> coverage(size);
  std::ranges::transform(nearest, coverage.begin(), likeness);

  std::vector<std::size_t> picked;
  const auto gain_of = [&](std::size_t index) {
    const auto row = squares.subspan(index * size, size);
    double sum = 0;
    for (std::size_t i = 0; i < size; ++i) sum += weights[i] * std::max(row[i] - coverage[i], 0.0);
    return Gain{.value = sum, .index = index, .picks = picked.size()};
  };
  // A pick can only lessen the other gains, so a stale one is an upper bound.
  std::priority_queue<Gain> gains;
  for (std::size_t index = 0; index < size; ++index) gains.push(gain_of(index));
  while (picked.size() < count && !gains.empty()) {
    const Gain best = gains.top();
    gains.pop();
    if (best.picks != picked.size()) {
      gains.push(gain_of(best.index));
      continue;
    }
    picked.push_back(best.index);
    const auto row = squares.subspan(best.index * size, size);
    for (std::size_t i = 0; i < size; ++i) coverage[i] = std::max(coverage[i], row[i]);
  }
  return picked;
}

}  // namespace instep::detail
