// Where the overlapping windows of a volume lie, as in MONAI's sliding_window_inference.
#pragma once

#include <cstdint>
#include <vector>

namespace instep::detail {

using Extents = std::vector<std::int64_t>;

/// For each axis, ascending. A window that is longer than the volume is centred on it, so it starts
/// below 0. Throws std::invalid_argument if `size` or `overlap` is bad, or does not fit `space`.
std::vector<Extents> window_starts(const Extents& space, const Extents& size,
                                   const std::vector<double>& overlap);

}  // namespace instep::detail
