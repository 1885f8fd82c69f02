// A number that all ranks share, and the work queue built on it.
#pragma once

#include <cstdint>
#include <optional>

#include "instep/group.hpp"

namespace instep::detail {

/// Starts at zero. Using it needs no call from any other rank, not even its owner, who need only
/// be alive. A group's 64 newest counters are valid.
class Counter {
 public:
  /// Collective. Ranks that name the same `owner` share one counter.
  Counter(Group group, int owner, CallOptions options);

  /// Returns the earlier value.
  std::int64_t add(std::int64_t amount);

 private:
  Group group_;
  CallOptions options_;
  int owner_;
  int index_;
  std::int64_t zero_ = 0;
};

/// Hands out each of the numbers below `count` once, to whichever rank asks next.
class WorkQueue {
 public:
  /// Collective. Ranks that name the same `owner` share one queue.
  WorkQueue(Group group, std::int64_t count, int owner, CallOptions options)
      : taken_(std::move(group), owner, std::move(options)), count_(count) {}

  std::optional<std::int64_t> next() {
    const std::int64_t item = taken_.add(1);
    return item < count_ ? std::optional(item) : std::nullopt;
  }

  /// Nobody gets any more.
  void cancel() { taken_.add(count_); }

 private:
  Counter taken_;
  std::int64_t count_;
};

}  // namespace instep::detail
