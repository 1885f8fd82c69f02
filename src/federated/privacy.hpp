// The Gaussian mechanism on the clients' changes.
#pragma once

#include <cstddef>
#include <span>

#include "federated/reproducible_sum.hpp"

namespace instep::detail {

/// Adds the change from `before` to `tensors`, scaled down to the norm `clip` if it is longer.
/// `before` may go on beyond the tensors. A change whose norm overflows adds nothing.
void add_clipped(ReproducibleSum& sum, flat::Tensors tensors, std::span<const double> before,
                 double clip);

/// Adds Gaussian noise. `random` has 16 uniform bytes for every two values, or one at the end.
void add_noise(std::span<double> values, std::span<const std::byte> random, double deviation);

}  // namespace instep::detail
