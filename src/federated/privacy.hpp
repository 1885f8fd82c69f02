// Bounds what one client can change, for differential privacy.
#pragma once

#include <span>

#include "federated/reproducible_sum.hpp"

namespace instep::detail {

/// Adds the change from `before` to `tensors`, scaled down to the norm `clip` if it is longer.
/// `before` may go on beyond the tensors. A change whose norm overflows adds nothing.
void add_clipped(ReproducibleSum& sum, flat::Tensors tensors, std::span<const double> before,
                 double clip);

}  // namespace instep::detail
