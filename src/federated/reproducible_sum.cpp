#include "federated/reproducible_sum.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

namespace instep::detail {
namespace {

constexpr std::size_t levels_per_call = 1U << 20U;
constexpr int widest_bin = 51;       // A rounder must stay in its binade when a part is added.
constexpr int narrowest_bin = 10;    // So that a byte can number the bins.
constexpr int highest_place = 2040;  // Above the least double's; a rounder there is still finite.

/// Moves an element's two bins up to `needed`, if they are below it.
inline void raise_level(double& high, double& low, std::uint8_t& level, std::uint8_t needed) {
  if (needed <= level) return;
  low = needed == level + 1 ? high : 0;
  high = 0;
  level = needed;
}

/// `condition ? value : 0`, which GCC would turn into a branch.
inline double only_if(bool condition, double value) {
  return std::bit_cast<double>(std::bit_cast<std::uint64_t>(value) &
                               -static_cast<std::uint64_t>(condition));
}

/// What add() does for finite terms and levels, without branches or tables, so that it vectorises.
[[gnu::always_inline]] inline void add_finite(const double* __restrict values, std::size_t count,
                                              double weight, std::uint32_t width,
                                              double* __restrict high, double* __restrict low,
                                              std::uint8_t* __restrict levels) {
  const std::uint32_t reciprocal = ((1U << 20U) / width) + 1;  // Exact for 12-bit dividends.
  for (std::size_t i = 0; i < count; ++i) {
    const double term = weight * values[i];
    const auto exponent = static_cast<std::uint32_t>(std::bit_cast<std::uint64_t>(term) >> 52U);
    const std::uint32_t needed = ((((exponent & 0x7FFU) + 52) * reciprocal) >> 20U) - 1;
    const std::uint32_t before = levels[i];
    const std::uint32_t level = std::max(before, needed);
    const double kept_low =
        only_if(level == before, low[i]) + only_if(level == before + 1, high[i]);
    const std::uint64_t bits = (std::uint64_t{(level * width) + 1} << 52U) | (1ULL << 51U);
    const auto rounder = std::bit_cast<double>(bits);
    const auto next_rounder = std::bit_cast<double>(bits + (std::uint64_t{width} << 52U));
    const double upper = (term + next_rounder) - next_rounder;
    high[i] = only_if(level == before, high[i]) + upper;
    low[i] = kept_low + (((term - upper) + rounder) - rounder);
    levels[i] = static_cast<std::uint8_t>(level);
  }
}

/// False, with nothing done, if a term or a level may be infinite.
[[gnu::always_inline]] inline bool try_finite(std::span<const double> values, double weight,
                                              std::uint32_t width, double* high, double* low,
                                              std::uint8_t* levels) {
  constexpr std::uint64_t exponent = 0x7FFULL << 52U;
  constexpr std::uint64_t margin = 256ULL << 52U;  // More than any two bins.
  std::uint64_t carries = 0;
  for (const double value : values) {
    carries |= (std::bit_cast<std::uint64_t>(weight * value) & exponent) + margin;
  }
  std::uint8_t highest = 0;
  for (std::size_t i = 0; i < values.size(); ++i) highest = std::max(highest, levels[i]);
  if (carries >> 63U != 0 || highest == std::numeric_limits<std::uint8_t>::max()) return false;
  add_finite(values.data(), values.size(), weight, width, high, low, levels);
  return true;
}

#ifdef __x86_64__
[[gnu::target("avx2")]] bool try_with_avx2(auto... arguments) { return try_finite(arguments...); }
#endif

bool try_vectorised(auto... arguments) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return try_with_avx2(arguments...);
#endif
  return try_finite(arguments...);
}

}  // namespace

ReproducibleSum::ReproducibleSum(std::span<double> room)
    : high_(room.first(room.size() / 2)),
      low_(room.subspan(high_.size(), high_.size())),
      levels_(high_.size()),
      highest_(std::min(high_.size(), levels_per_call)) {}

void ReproducibleSum::reset(std::size_t terms) {
  // A part is at most half a unit of the next bin, and all of them must fit into 53 bits.
  const int width =
      std::clamp(std::countl_zero(std::uint64_t{terms}) - 10, narrowest_bin, widest_bin);
  width_ = static_cast<std::uint32_t>(width);
  for (int bin = 0; bin * width <= highest_place; ++bin) {
    rounders_[static_cast<std::size_t>(bin)] = std::ldexp(1.5, (bin * width) - 1022);
  }
  for (int exponent = 0; Level& level : level_of_exponent_) {
    // The first bin in which a number of this biased exponent rounds to zero.
    const int above = (exponent++ + 52 + width) / width;
    level = (above - 1) * width <= highest_place ? static_cast<Level>(above - 2) : infinite;
  }
  std::ranges::fill(high_, 0.0);
  std::ranges::fill(low_, 0.0);
  std::ranges::fill(levels_, Level{0});
}

void ReproducibleSum::add(std::size_t first, std::span<const double> values, double weight) {
  if (first + values.size() > high_.size()) throw std::invalid_argument("a term is too long");
  const std::span<double> high = high_.subspan(first);
  const std::span<double> low = low_.subspan(first);
  const std::span<Level> levels = std::span(levels_).subspan(first);
  if (try_vectorised(values, weight, width_, high.data(), low.data(), levels.data())) return;
  for (std::size_t i = 0; i < values.size(); ++i) {
    const double term = weight * values[i];
    const Level needed = level_of_exponent_[(std::bit_cast<std::uint64_t>(term) >> 52U) & 0x7FFU];
    raise_level(high[i], low[i], levels[i], needed);
    if (const std::size_t level = levels[i]; level != infinite) [[likely]] {
      const double upper = (term + rounders_[level + 1]) - rounders_[level + 1];
      const double lower = ((term - upper) + rounders_[level]) - rounders_[level];
      high[i] += upper;
      low[i] += lower;
    } else if (needed == infinite) {
      high[i] += term * std::numeric_limits<double>::infinity();
    }
  }
}

void ReproducibleSum::add(flat::Tensors tensors, double weight) {
  flat::for_each_tile(
      tensors, [&](std::size_t first, std::span<double> values) { add(first, values, weight); });
}

void ReproducibleSum::finish(Group& group, const CallOptions& options) {
  for (std::size_t first = 0; group.size() > 1 && first < levels_.size();
       first += highest_.size()) {
    const std::span batch(highest_.data(), std::min(highest_.size(), levels_.size() - first));
    std::copy_n(&levels_[first], batch.size(), batch.begin());
    group.all_reduce(batch, Op::max, options);
    for (std::size_t i = 0; i < batch.size(); ++i) {
      raise_level(high_[first + i], low_[first + i], levels_[first + i], batch[i]);
    }
  }
  group.reduce(std::span(high_.data(), 2 * high_.size()), Op::sum, 0, options);
  if (group.rank() != 0) return;
  for (std::size_t i = 0; i < high_.size(); ++i) high_[i] += low_[i];
}

}  // namespace instep::detail
