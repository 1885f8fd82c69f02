// The best of one rank's scores, in a single sweep and with memory for twice as many.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "instep/rows.hpp"

namespace instep::detail {

/// What top_k would return to a group of one. NaN is a std::invalid_argument that names its id.
template <Score T>
std::vector<Scored<T>> select_best(std::span<const T> scores, std::span<const std::int64_t> ids,
                                   std::size_t k);

}  // namespace instep::detail
