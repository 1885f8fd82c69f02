// What a rank tells each peer of a guarded call, and how two such calls are compared.
#pragma once

#include <atomic>
#include <span>

#include "guard/guarded_group.hpp"
#include "instep/detail/guard.hpp"

namespace instep::detail {

/// It holds the call's description too, so that whoever finds a mismatch can put it in words alone.
struct Notice {
  enum class Kind : std::uint8_t {
    call,
    unchecked,  ///< The series' messages may go to a receive from any source, so none has a number.
    farewell,   ///< The sender is leaving, and its backend has finished all its calls.
    tally,      ///< A step of a Tally. `fingerprint` is the sum, and `made` the earliest time.
    settled,    ///< All ranks have made the series' first `number` calls alike.
    presence,   ///< A tallied call that has stalled. It is passed on to all ranks of the job.
  };

  Kind kind = Kind::call;
  bool in_backward = false;
  std::uint8_t site_bytes = 0;
  std::int8_t step = 0;   ///< Of a tally. For a presence, the way round the ring: 1 or -1.
  std::int32_t rank = 0;  ///< The sender's, in the group.
  std::uint64_t series = 0;
  std::uint64_t number = 0;  ///< Among the series' collectives, from 1.
  std::uint64_t fingerprint = 0;
  Instant made;
  // Only a call and a presence have the rest.
  std::uint64_t sends = 0;  ///< Elements, to the reader.
  std::uint64_t expects = 0;
  std::uint32_t parts = 1;
  std::int32_t origin = 0;  ///< A presence's first sender, in the job.
  std::uint64_t total = 0;  ///< The elements of all parts.
  std::uint64_t stream = 0;
  std::uint64_t position = 0;
  Summary summary;
  std::array<char, 128> site{};  // Last, so that its unused end need not travel.

  [[nodiscard]] std::size_t bytes() const;
  [[nodiscard]] std::string text() const;
  [[nodiscard]] Site where() const { return {{site.data(), site_bytes}, in_backward}; }
};

/// Calls that match in the order in which they are made: a group's collectives on one backend, or
/// its messages from one rank to another.
std::uint64_t series_of(const GuardedGroup& group, const GuardedCall& call, int from, int to);

/// A call of this rank's, from its launch until it has both finished and been found alike.
struct PendingCall {
  PendingCall(std::shared_ptr<GuardedGroup> its_group, GuardedCall&& made);

  [[nodiscard]] bool is_message() const { return detail::is_message(call.summary.operation); }
  [[nodiscard]] bool is_from_any() const { return is_message() && call.summary.root == any_source; }
  [[nodiscard]] bool is_tallied() const { return group->tallies() && !is_message(); }
  /// The other ranks that take part.
  [[nodiscard]] std::span<const int> peers() const;
  [[nodiscard]] std::uint64_t sends(int to) const;
  [[nodiscard]] std::uint64_t expects(int from) const;
  /// Whether its output, or the fact that it has ended, comes from other ranks.
  [[nodiscard]] bool receives() const;
  /// Acquire pairs with the matcher's release, though the flag guards no data of its own.
  [[nodiscard]] bool is_agreed() const { return agreed.load(std::memory_order_acquire); }
  /// Whether the backend has not taken it. Relaxed: the watcher looks again at its next tick.
  [[nodiscard]] bool is_refused() const { return refused.load(std::memory_order_relaxed); }

  /// All ranks' balances sum to zero only if their calls fit.
  [[nodiscard]] std::uint64_t balance() const;
  [[nodiscard]] bool fits(const Notice& theirs) const;
  [[nodiscard]] bool repeats(const PendingCall& earlier) const;
  /// From the notices that have been heard. `number` counts the series' calls from 1.
  [[nodiscard]] Failure explain_mismatch(std::uint64_t number) const;

  const std::shared_ptr<GuardedGroup> group;
  const GuardedCall call;
  Notice notice;  ///< Constant once it has been sent. Its sizes are those for the last reader.
  std::atomic<bool> agreed{false};
  std::atomic<bool> refused{false};
  std::atomic<int> unseen_waiter{0};     ///< A thread id. Relaxed throughout: it is only a hint.
  std::atomic<bool> was_awaited{false};  ///< By a read. Relaxed: it only spares a second wait.

  // The matcher's lock guards these.
  std::vector<Notice> heard;
  std::shared_ptr<Tracker> tracker;
  std::uint64_t holds_up = 0;  ///< The latest stream that waits for it.
  bool is_announced = false;
};

}  // namespace instep::detail
