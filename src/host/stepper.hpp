// The step, from which every collective on a host is made: write, post, wait for all, read.
#pragma once

#include "host/arena.hpp"
#include "monitor/local_ranks.hpp"

namespace instep::detail {

/// Steps alternate between two stages. A rank writes for step s + 2 only after all have posted
/// s + 1, which each does after reading s; so nothing is overwritten while it is being read.
class Stepper {
 public:
  Stepper(const LocalRanks& local, const Arena& arena, Sequence sequence)
      : local_(local), arena_(arena), bells_(local.status.group().step_bells[index_of(sequence)]) {}

  /// Where to put `bytes` for the next step.
  [[nodiscard]] std::byte* outbox(std::size_t bytes) const {
    return place(local_.local_rank, step_ + 1, bytes);
  }

  /// Posts the outbox and waits for all ranks. Returns their digests, merged.
  CallDigest exchange(const CallDigest& digest, Waiter& waiter, const Ranks& needed);

  /// The `bytes` that `rank` posted at the latest step.
  [[nodiscard]] const std::byte* inbox(int rank, std::size_t bytes) const {
    return place(rank, step_, bytes);
  }

  [[nodiscard]] std::size_t longest_of(int rank) const {
    return arena_.signal(rank, step_).digest.longest;
  }

 private:
  [[nodiscard]] std::byte* place(int rank, std::uint64_t step, std::size_t bytes) const {
    return bytes <= sizeof(Signal::payload) ? arena_.signal(rank, step).payload.data()
                                            : arena_.stage(rank, step);
  }

  const LocalRanks& local_;
  const Arena& arena_;
  std::array<GroupSlot::StepBell, 2>& bells_;
  std::uint64_t step_ = 0;
};

}  // namespace instep::detail
