#include "data/sketches.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>
#include <string_view>
#include <vector>

namespace instep::detail {
namespace {

constexpr std::size_t sketch_block = 1024;
/// Smaller values may be all that is left of larger ones that cancelled, with those ones' error.
constexpr double least_magnitude = 1e-3;

/// Of either sign, and never near 0, so that every element counts.
template <class Engine>
double drawn_factor(Engine& engine) {
  const double drawn = std::uniform_real_distribution<double>(-1, 1)(engine);
  return drawn + std::copysign(0.5, drawn);
}

const std::array<double, sketch_block>& block_factors() {
  static const auto factors = [] {
    std::mt19937_64 engine;  // NOLINT(bugprone-random-generator-seed): any fixed seed will do.
    std::array<double, sketch_block> drawn{};
    std::ranges::generate(drawn, [&] { return drawn_factor(engine); });
    return drawn;
  }();
  return factors;
}

std::size_t hash_of(std::span<const std::byte> bytes) {
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
}

}  // namespace

Sketch::Sketch(std::span<const std::byte> bytes) : hash_(hash_of(bytes)) {}

template <class T>
Sketch::Sketch(std::span<const T> values, float tolerance) {
  measure(values);
  if (!std::isfinite(norm_)) {
    // Values whose squares could overflow are compared exactly, like infinities.
    constexpr double largest = 1e140;
    std::vector<T> ordinary(values.begin(), values.end());
    std::vector<T> special(values.size());
    for (std::size_t at = 0; at < values.size(); ++at) {
      if (std::abs(values[at]) <= largest) continue;
      special[at] = std::isnan(values[at]) ? std::numeric_limits<T>::quiet_NaN() : values[at];
      ordinary[at] = 0;
    }
    measure(std::span<const T>(ordinary));
    hash_ = hash_of(std::as_bytes(std::span(special)));
  }
  slack_ = tolerance * std::max(norm_, least_magnitude * std::sqrt(values.size()));
}

template <class T>
void Sketch::measure(std::span<const T> values) {
  const auto& factors = block_factors();
  std::minstd_rand engine;  // NOLINT(bugprone-random-generator-seed): sketches need equal factors.
  std::array<double, columns> squares = {};
  sums_ = {};
  for (std::size_t first = 0; first < values.size(); first += sketch_block) {
    const auto block = values.subspan(first, std::min(sketch_block, values.size() - first));
    std::array<double, columns> sums = {};
    const auto add_row = [&](std::size_t row, std::size_t count) {
      for (std::size_t column = 0; column < count; ++column) {
        const double value = block[row + column];
        sums[column] += value * factors[row + column];
        squares[column] += value * value;
      }
    };
    std::size_t row = 0;
    for (; row + columns <= block.size(); row += columns) add_row(row, columns);
    add_row(row, block.size() - row);
    const double factor = drawn_factor(engine);
    for (std::size_t column = 0; column < columns; ++column) sums_[column] += factor * sums[column];
  }
  norm_ = 0;
  for (const double each : squares) norm_ += each;
  norm_ = std::sqrt(norm_);
}

bool Sketch::agrees_with(const Sketch& other) const {
  const auto is_close = [slack = std::max(slack_, other.slack_)](double one, double another) {
    return std::abs(one - another) <= slack;
  };
  return hash_ == other.hash_ && is_close(norm_, other.norm_) &&
         std::ranges::equal(sums_, other.sums_, is_close);
}

template Sketch::Sketch(std::span<const float>, float);
template Sketch::Sketch(std::span<const double>, float);

}  // namespace instep::detail
