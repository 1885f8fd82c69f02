// Picks samples that stand for many uncertain ones, as uncertainty herding does. Local.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace instep::detail {

/// A sample is covered as far as it resembles its nearest labelled or picked one, by a Gaussian
/// kernel. Each pick adds the most to the sum of that coverage times `weights`.
///
/// `squares` holds the squared distances between all samples, row by row, and is overwritten.
/// `nearest` is each one's squared distance to the labelled ones, infinite if there are none.
/// Returns indices in the order of picking. Ties go to the lower index.
std::vector<std::size_t> pick_by_herding(std::span<double> squares, std::span<const double> nearest,
                                         std::span<const double> weights, std::size_t count);

}  // namespace instep::detail
