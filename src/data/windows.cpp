#include "data/windows.hpp"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <sstream>
#include <stdexcept>
#include <utility>

namespace instep::detail {
namespace {

using Axis = WindowPlan::Axis;

constexpr double sigma_over_size = 0.125;
constexpr float least_weight = 1e-3F;

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  throw std::invalid_argument(text.str());
}

Axis axis_of(std::int64_t length, std::int64_t size, double overlap) {
  if (length < 1) refuse("it is empty");
  if (size < 1) refuse("size must be at least 1, not ", size);
  if (!(overlap >= 0 && overlap < 1)) refuse("overlap must be from 0 to below 1, not ", overlap);
  if (size >= length) return {length, size, {(length - size) / 2}};
  const auto stride = static_cast<std::int64_t>(static_cast<double>(size) * (1 - overlap));
  Extents starts;
  for (std::int64_t at = 0; at + size < length; at += std::max<std::int64_t>(stride, 1)) {
    starts.push_back(at);
  }
  starts.push_back(length - size);
  return {length, size, std::move(starts)};
}

/// The places in a window, from `first` on, that lie inside the volume.
struct Inside {
  Inside(const Axis& axis, std::int64_t start)
      : first(std::max<std::int64_t>(-start, 0)), count(std::min(axis.size, axis.length)) {}

  std::int64_t first;
  std::int64_t count;
};

std::vector<float> weights_along(const Axis& axis, WindowWeights kind) {
  std::vector<float> weights(static_cast<std::size_t>(axis.size), 1);
  if (kind == WindowWeights::constant) return weights;
  const auto size = static_cast<double>(axis.size);
  for (double place = (1 - size) / 2; float& weight : weights) {
    weight = static_cast<float>(std::exp(-std::pow(place / (sigma_over_size * size), 2) / 2));
    place += 1;
  }
  return weights;
}

}  // namespace

WindowPlan::WindowPlan(const Extents& space, const Extents& size,
                       const std::vector<double>& overlap) {
  if (space.empty()) refuse("it needs a dimension of channels, and at least one of space");
  for (const auto& [name, given] : {std::pair("size", size.size()), {"overlap", overlap.size()}}) {
    if (given == space.size()) continue;
    refuse("it has ", space.size(), " dimensions after its channels, but ", name, " has ", given);
  }
  for (std::size_t at = 0; at < space.size(); ++at) {
    count_ *= std::ssize(axes_.emplace_back(axis_of(space[at], size[at], overlap[at])).starts);
  }
}

Extents WindowPlan::corner(std::int64_t window) const {
  if (window < 0 || window >= count_) throw std::out_of_range("there is no such window");
  Extents corner(axes_.size());
  for (std::size_t at = axes_.size(); at-- > 0;) {
    const Extents& starts = axes_[at].starts;
    corner[at] = starts[static_cast<std::size_t>(window % std::ssize(starts))];
    window /= std::ssize(starts);
  }
  return corner;
}

Blend::Blend(WindowPlan plan, WindowWeights weights) : plan_(std::move(plan)), weights_{1} {
  for (const Axis& axis : plan_.axes()) {
    const std::vector<float> along = weights_along(axis, weights);
    const std::vector<float> before = std::exchange(weights_, {});
    weights_.reserve(before.size() * along.size());
    for (const float outer : before) {
      for (const float inner : along) weights_.push_back(outer * inner);
    }
    voxels_ *= axis.length;
  }
  for (float& weight : weights_) weight = std::max(weight, least_weight);
}

std::vector<Blend::Run> Blend::runs_of(std::int64_t window) const {
  const Extents corner = plan_.corner(window);
  std::vector<Run> runs{{0, 0}};
  for (std::size_t at = 0; at < corner.size(); ++at) {
    const Axis& axis = plan_.axes()[at];
    const Inside inside(axis, corner[at]);
    const std::int64_t end = inside.first + (at + 1 == corner.size() ? 1 : inside.count);
    for (const Run& outer : std::exchange(runs, {})) {
      for (std::int64_t place = inside.first; place < end; ++place) {
        runs.push_back({(outer.in_window * axis.size) + place,
                        (outer.in_volume * axis.length) + corner[at] + place});
      }
    }
  }
  return runs;
}

template <class T>
void Blend::add(std::span<const T> windows, std::span<T> output) {
  const std::int64_t channels = std::ssize(output) / voxels_;
  const std::int64_t each = channels * std::ssize(weights_);
  if (each == 0 || std::ssize(output) % voxels_ != 0 || std::ssize(windows) % each != 0 ||
      windows.empty() || std::ssize(windows) / each > plan_.count() - added_) {
    throw std::invalid_argument("these windows do not fit the output");
  }
  const std::int64_t length = Inside(plan_.axes().back(), 0).count;
  for (const T* window = windows.data(); window != windows.data() + windows.size();) {
    const std::vector<Run> runs = runs_of(added_++);
    for (std::int64_t channel = 0; channel < channels; ++channel, window += weights_.size()) {
      for (const Run& run : runs) {
        const T* values = window + run.in_window;
        const float* weights = weights_.data() + run.in_window;
        T* sums = output.data() + (channel * voxels_) + run.in_volume;
        for (std::int64_t at = 0; at < length; ++at) sums[at] += values[at] * T{weights[at]};
      }
    }
  }
  if (is_whole()) divide(output);
}

/// Row by row, which spares the root a volume of summed weights.
template <class T>
void Blend::sum_weights(std::int64_t row, std::span<T> sums) const {
  const Axis& last = plan_.axes().back();
  Extents covering{0};  // Where the rows of weights start that windows lay over this row.
  std::int64_t step = last.size;
  for (const Axis& axis : plan_.axes() | std::views::reverse | std::views::drop(1)) {
    const std::int64_t place = row % axis.length;
    const Extents inner = std::exchange(covering, {});
    for (const std::int64_t start : axis.starts) {
      if (place < start || place >= start + axis.size) continue;
      for (const std::int64_t offset : inner) covering.push_back(((place - start) * step) + offset);
    }
    row /= axis.length;
    step *= axis.size;
  }
  std::ranges::fill(sums, 0);
  for (const std::int64_t offset : covering) {
    for (const std::int64_t start : last.starts) {
      const Inside inside(last, start);
      const float* weights = weights_.data() + offset + inside.first;
      T* part = sums.data() + (start + inside.first);
      for (std::int64_t at = 0; at < inside.count; ++at) part[at] += T{weights[at]};
    }
  }
}

template <class T>
void Blend::divide(std::span<T> output) const {
  const std::int64_t length = plan_.axes().back().length;
  std::vector<T> sums(static_cast<std::size_t>(length));
  for (std::int64_t row = 0; row < voxels_ / length; ++row) {
    sum_weights(row, std::span(sums));
    for (std::int64_t first = row * length; first < std::ssize(output); first += voxels_) {
      T* values = output.data() + first;
      for (std::size_t at = 0; at < sums.size(); ++at) values[at] /= sums[at];
    }
  }
}

template void Blend::add(std::span<const float>, std::span<float>);
template void Blend::add(std::span<const double>, std::span<double>);

}  // namespace instep::detail
