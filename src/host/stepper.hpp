// The step, from which every collective on a host is made: write, post, wait for all, read.
#pragma once

#include "host/arena.hpp"
#include "monitor/local_ranks.hpp"

namespace instep::detail {

/// Where ranks have put their data for a step. The values merge as bits.
enum class Sources : std::uint8_t { none, arena, buffers, mixed };

/// Steps alternate between two stages. A rank writes for step s + 2 only after all have posted
/// s + 1, which each does after reading s; so nothing is overwritten while it is being read.
///
/// Data with one reader goes by lane instead. Each pair of ranks has two, holds one each, and
/// swaps them. So a rank writes where it has just read, and finds those lines in its own cache.
class Stepper {
 public:
  struct Posted {
    CallDigest digest;
    Sources sources;
  };

  Stepper(const LocalRanks& local, const Arena& arena, Sequence sequence)
      : local_(local), arena_(arena), bells_(local.status.group().step_bells[index_of(sequence)]) {}

  /// Where to put `bytes` for the next step.
  [[nodiscard]] std::byte* outbox(std::size_t bytes) const {
    return place(local_.local_rank, step_ + 1, bytes);
  }

  /// Posts the outbox and waits for all ranks. Returns what they have posted, merged.
  Posted exchange(const CallDigest& digest, Sources sources, Waiter& waiter, const Ranks& needed);

  /// The same within a call whose digests have been found to fit.
  void step(const CallDigest& digest, Waiter& waiter) {
    exchange(digest, Sources::none, waiter, local_.ranks);
  }

  /// For a rank that knows the call to have failed. Throws the cause, once that has been recorded.
  [[noreturn]] void await_failure(Waiter& waiter);

  /// The `bytes` that `rank` posted at the latest step.
  [[nodiscard]] const std::byte* inbox(int rank, std::size_t bytes) const {
    return place(rank, step_, bytes);
  }

  [[nodiscard]] std::size_t longest_of(int rank) const {
    return arena_.signal(rank, step_).digest.longest;
  }

  /// The lane that this rank holds of the two that it shares with `peer`.
  [[nodiscard]] std::byte* lane(int peer) const {
    return swapped_ ? arena_.lane(peer, local_.local_rank) : arena_.lane(local_.local_rank, peer);
  }
  /// All ranks do this after the same steps.
  void swap_lanes() { swapped_ = !swapped_; }

 private:
  [[nodiscard]] std::byte* place(int rank, std::uint64_t step, std::size_t bytes) const {
    return bytes <= sizeof(Signal::payload) ? arena_.signal(rank, step).payload.data()
                                            : arena_.stage(rank, step);
  }

  const LocalRanks& local_;
  const Arena& arena_;
  std::array<GroupSlot::StepBell, 2>& bells_;
  std::uint64_t step_ = 0;
  bool swapped_ = false;
};

}  // namespace instep::detail
