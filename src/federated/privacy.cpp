#include "federated/privacy.hpp"

#include <cmath>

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

}  // namespace instep::detail
