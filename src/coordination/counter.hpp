// A number that all ranks share, and the work queue and the failure watch built on it.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>

#include "instep/group.hpp"

namespace instep::detail {

/// Starts at zero. Using it needs no call from any other rank, not even its owner, who need only
/// be alive. It keeps its slot until every rank has destroyed it.
class Counter {
 public:
  /// Collective. Ranks that name the same `owner` share one counter. If all of the group's slots
  /// are in use, every rank throws std::length_error.
  Counter(Group group, int owner, CallOptions options);
  Counter(const Counter&) = delete;
  Counter& operator=(const Counter&) = delete;
  ~Counter();

  /// Returns the earlier value.
  std::int64_t add(std::int64_t amount);

 private:
  std::int64_t add_here(int slot, std::int64_t amount);

  Group group_;
  CallOptions options_;
  int owner_;
  int slot_ = 0;
  std::int64_t zero_ = 0;
};

/// Hands out each of the numbers below `count` once, to whichever rank asks next.
class WorkQueue {
 public:
  /// Collective. Ranks that name the same `owner` share one queue.
  WorkQueue(Group group, std::int64_t count, int owner, CallOptions options)
      : taken_(std::in_place, std::move(group), owner, std::move(options)), count_(count) {}

  std::optional<std::int64_t> next();
  /// Nobody gets any more.
  void cancel();

 private:
  std::optional<Counter> taken_;  ///< Given up as soon as the queue is empty.
  std::int64_t count_;
};

/// Lets ranks that work on their own for long learn early that the work is in vain. The agree()
/// that ends the work then says why.
class FailureWatch {
 public:
  /// Collective.
  FailureWatch(const Group& group, CallOptions options);

  /// This rank has failed.
  void report();
  /// Whether a rank has failed or is lost. It looks only now and then, so it is cheap to ask.
  bool another_failed();

 private:
  Group group_;
  Counter failures_;
  std::chrono::steady_clock::time_point next_look_;
  bool failed_ = false;
};

}  // namespace instep::detail
