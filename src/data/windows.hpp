// Overlapping windows of a volume: where they lie, and the weighted mean of their outputs.
// Placement, padding and weights are those of MONAI's sliding_window_inference.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace instep::detail {

using Extents = std::vector<std::int64_t>;

/// Windows are numbered in row-major order of their corners.
class WindowPlan {
 public:
  struct Axis {
    std::int64_t length;  ///< The volume's.
    std::int64_t size;    ///< A window's.
    /// Ascending. A window that is longer than the volume is centred on it, so it starts below 0.
    Extents starts;
  };

  /// Throws std::invalid_argument if `size` or `overlap` is bad, or does not fit `space`.
  WindowPlan(const Extents& space, const Extents& size, const std::vector<double>& overlap);

  [[nodiscard]] const std::vector<Axis>& axes() const { return axes_; }
  [[nodiscard]] std::int64_t count() const { return count_; }
  [[nodiscard]] Extents corner(std::int64_t window) const;

 private:
  std::vector<Axis> axes_;
  std::int64_t count_ = 1;
};

enum class WindowWeights : std::uint8_t { constant, gaussian };

/// Windows are added in their order, so the bits do not depend on who computed them, or when.
class Blend {
 public:
  Blend(WindowPlan plan, WindowWeights weights);

  /// Adds the next windows, as [window][channel][size...], to `output`, as [channel][space...].
  /// That is zero at first, and the weighted mean after the last window. T is float or double.
  template <class T>
  void add(std::span<const T> windows, std::span<T> output);

  [[nodiscard]] bool is_whole() const { return added_ == plan_.count(); }

 private:
  /// The part of a window's row, along the last axis, that lies inside the volume.
  struct Run {
    std::int64_t in_window;
    std::int64_t in_volume;
  };

  [[nodiscard]] std::vector<Run> runs_of(std::int64_t window) const;
  template <class T>
  void sum_weights(std::int64_t row, std::span<T> sums) const;
  template <class T>
  void divide(std::span<T> output) const;

  WindowPlan plan_;
  std::vector<float> weights_;  ///< Of one window.
  std::int64_t voxels_ = 1;
  std::int64_t added_ = 0;
};

}  // namespace instep::detail
