// The weighted mean of the ranks' models.
#pragma once

#include <source_location>
#include <span>
#include <vector>

#include "instep/group.hpp"

namespace instep {

/// Replaces each of `tensors` by its mean over the ranks, in which this rank counts `weight`.
///
/// The tensors may differ in type, and must not overlap. Sums are taken in float64, and integers
/// round to the nearest. A bad weight, a NaN, an infinity or a type without arithmetic is a
/// std::invalid_argument on its rank and a RemoteError on the others; if all weights are zero, it
/// is a std::invalid_argument everywhere. These change nothing, and the group stays usable. A rank
/// of weight zero may hold any values.
void average(Group& group, const std::vector<Buffer>& tensors, double weight,
             const CallOptions& options = std::source_location::current());

/// The same, for one span of numbers.
template <class T, std::size_t Extent>
void average(Group& group, std::span<T, Extent> values, double weight,
             const CallOptions& options = std::source_location::current()) {
  static_assert(dtype_of<T>() != DType::bytes, "pass numbers, or a std::vector of Buffers");
  average(group, std::vector<Buffer>{values}, weight, options);
}

}  // namespace instep
