#include "federated/privacy.hpp"

#include <array>
#include <cmath>
#include <cstring>
#include <numbers>

namespace instep::detail {

void add_clipped(ReproducibleSum& sum, flat::Tensors tensors, std::span<const double> before,
                 double clip) {
  if (flat::length(tensors) > before.size()) throw std::invalid_argument("a change is too long");
  const auto for_each_change = [&](auto action) {
    flat::for_each_tile(tensors, [&](std::size_t first, std::span<double> values) {
      for (std::size_t i = 0; i < values.size(); ++i) {
        values[i] = flat::change(before[first + i], values[i]);
      }
      action(first, values);
    });
  };
  double squares = 0;
  for_each_change([&](std::size_t, std::span<const double> changes) {
    for (const double change : changes) squares += change * change;
  });
  if (!std::isfinite(squares)) return;
  const double norm = std::sqrt(squares);
  for_each_change([&](std::size_t first, std::span<const double> changes) {
    sum.add(first, changes, norm > clip ? clip / norm : 1);
  });
}

void add_noise(std::span<double> values, std::span<const std::byte> random, double deviation) {
  std::array<std::uint64_t, 2> words{};
  if (random.size() < (values.size() + 1) / 2 * sizeof(words)) {
    throw std::invalid_argument("the random bytes are too few");
  }
  const auto uniform = [](std::uint64_t word) {
    return (static_cast<double>(word) + 0.5) * 0x1p-64;
  };
  for (std::size_t i = 0; i < values.size(); i += 2) {  // By Box and Muller's method.
    std::memcpy(words.data(), &random[i / 2 * sizeof(words)], sizeof(words));
    const double radius = deviation * std::sqrt(-2 * std::log(uniform(words[0])));
    const double angle = 2 * std::numbers::pi * uniform(words[1]);
    values[i] += radius * std::cos(angle);
    if (i + 1 < values.size()) values[i + 1] += radius * std::sin(angle);
  }
}

}  // namespace instep::detail
