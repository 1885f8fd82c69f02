// A sum of vectors whose bits depend neither on the order of its terms nor on who adds them.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "federated/flat.hpp"

namespace instep::detail {

/// A binned sum, after Demmel and Nguyen. The binary places are cut into fixed bins, and each term
/// into its parts in those bins, which add up without rounding. An element keeps the two highest
/// bins that its terms reach. Each of n terms loses at most n * 2^-51 of the largest.
class ReproducibleSum {
 public:
  /// `room` has two numbers for each element. After finish(), its first half is the sum.
  explicit ReproducibleSum(std::span<double> room);

  /// Starts from zero. `terms` bounds those of all ranks together, and is the same on all.
  void reset(std::size_t terms);

  /// Adds weight * values to the elements from `first` on. Terms beyond 10^290 may count as
  /// infinite.
  void add(std::size_t first, std::span<const double> values, double weight);
  void add(flat::Tensors tensors, double weight);

  /// Collective. Leaves the sum of all ranks' terms on rank 0.
  void finish(Group& group, const CallOptions& options);

 private:
  using Level = std::uint8_t;  ///< An element at level L keeps the bins L and L + 1.
  static constexpr Level infinite = 255;

  std::span<double> high_;
  std::span<double> low_;
  std::vector<Level> levels_;
  std::vector<Level> highest_;  ///< Over the ranks, for a batch of elements.
  std::uint32_t width_ = 1;     ///< Of a bin, in binary places.
  std::array<Level, 2048> level_of_exponent_{};
  /// Adding and then subtracting a bin's rounder cuts off all below that bin.
  std::array<double, infinite + 1> rounders_{};
};

}  // namespace instep::detail
