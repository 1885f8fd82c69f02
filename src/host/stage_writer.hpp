// Copies data into shared memory that other cores have read, in the way that is faster here.
#pragma once

#include <chrono>
#include <span>

#include "kernels/kernels.hpp"

namespace instep::detail {

/// A plain store must first take its cache line from the last reader. If that core shares no cache
/// with this one, a non-temporal store, which goes to memory, is several times faster; if it does,
/// that may be slower for both. Virtual machines hide and change which is the case, so now and then
/// two short runs are timed, one of each kind.
class StageWriter {
 public:
  /// Non-temporal stores are used while plain ones take over `margin` times as long.
  StageWriter(const kernels::Kernels& kernels, double margin)
      : kernels_(kernels), margin_(margin) {}

  void write(std::span<const std::byte> from, std::byte* to);

  /// Takes the times of two equal runs. One odd result, as after an interrupt, changes nothing.
  void weigh(std::chrono::nanoseconds plain, std::chrono::nanoseconds non_temporal);
  [[nodiscard]] bool bypasses_cache() const { return votes_ > most_votes / 2; }

 private:
  static constexpr int most_votes = 3;

  void copy(std::span<const std::byte> from, std::byte* to, bool past_cache) const;

  const kernels::Kernels& kernels_;
  double margin_;
  std::chrono::nanoseconds last_run_{};
  unsigned writes_ = 0;
  int votes_ = 0;  // For non-temporal stores.
};

}  // namespace instep::detail
