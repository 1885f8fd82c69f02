// Arithmetic between a model's tensors and one float64 vector that holds them end to end.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "coordination/agree.hpp"

namespace instep::detail::flat {

/// A complex element is two numbers of the vector. Each function makes one sweep, and throws
/// std::invalid_argument for a type without arithmetic or a vector of the wrong length.
using Tensors = std::span<const Buffer>;

std::size_t length(Tensors tensors);

void read(Tensors tensors, std::span<double> values);

/// The vector's numbers from `first` on.
void read_part(Tensors tensors, std::size_t first, std::span<double> values);

/// Calls `action(first, values)` with a copy of each short run of the vector, in order.
void for_each_tile(Tensors tensors, FunctionRef<void(std::size_t, std::span<double>)> action);

/// An infinity that has stayed, as in a mask, has not changed.
inline double change(double from, double to) { return from == to ? 0 : to - from; }

/// Rounds to the nearest, ties to even. Integers saturate.
void write(std::span<const double> values, Tensors tensors);

/// Moves `values` by `gain` times what has changed in `tensors` since they were written there. An
/// unchanged element's value keeps its extra precision.
void read_changes(Tensors tensors, std::span<double> values, double gain);

/// sum += weight * tensors
void accumulate(Tensors tensors, double weight, std::span<double> sum);

/// The first tensor with a NaN, or with an infinity that `before` lacks (a mask may keep its own).
/// An empty `before` has none.
std::optional<std::size_t> find_diverged(Tensors tensors, std::span<const double> before);

/// The first tensor that must not go into an average: one with a NaN, or one of the first
/// `parameters` with an infinity. The others are buffers, such as masks.
std::optional<std::size_t> find_unfit(Tensors tensors, std::size_t parameters);

/// Moves `values` the part `share`, above 0 and at most 1, of the way to `target`.
void blend(std::span<double> values, std::span<const double> target, double share);

/// Collective. The sum of the ranks' weights; std::invalid_argument on all if it is 0 or overflows.
double total_weight(Group& group, const Outcome& outcome, double weight,
                    const CallOptions& options);

/// The weighted mean over `group`, of tensors that the caller has checked. Its extra memory does
/// not grow with them. If it throws and the group is still usable, they are unchanged.
void average(Group& group, Tensors tensors, double weight, const CallOptions& options);

}  // namespace instep::detail::flat
