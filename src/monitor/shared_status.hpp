// What a group's ranks on one host know of each other, in shared memory that starts zeroed.
#pragma once

#include <array>
#include <atomic>

#include "call/engine.hpp"
#include "call/number.hpp"
#include "call/settings.hpp"
#include "call/tuning.hpp"
#include "diagnosis/report.hpp"
#include "monitor/shared_box.hpp"
#include "os/shared_memory.hpp"

namespace instep::detail {

/// One rank's part. Only that rank writes here, except to ring its bell or to count.
struct RankSlot {
  alignas(tuning::apart) os::Doorbell bell;
  alignas(tuning::apart) PerSequence<std::atomic<CallNumber>> asked;  ///< Its latest collectives.
  std::atomic<CallNumber> asked_on_main_thread;  ///< The latest of Sequence::own.
  std::atomic<CallNumber> awaited_alone;         ///< The same, if the process has no other thread.
  std::atomic<CallNumber> suspended;  ///< One that stands still while a signal handler waits.
  PerSequence<std::atomic<Instant>> arrived;  ///< At its latest collective across hosts.
  alignas(tuning::apart) std::array<std::atomic<std::int64_t>, counters_per_rank> counters;
  alignas(tuning::apart) std::atomic<bool> left;
  Identity identity;
  SharedBox<8 * tuning::KiB> leave_reason;
  SharedBox<32 * tuning::KiB> failure;
  SharedBox<128 * tuning::KiB> description;
};

/// The part that every rank writes.
struct GroupSlot {
  /// The first collective that cannot finish, inverted so that zero means none.
  PerSequence<std::atomic<CallNumber>> inverse_failed_call;
  PerSequence<std::atomic<CallNumber>> mismatched_call;
  /// The latest collective for which a rank has gone to sleep, and when that rank made it.
  PerSequence<std::atomic<CallNumber>> awaited_call;
  PerSequence<std::atomic<Instant>> awaited_since;
  std::atomic<int> first_to_fail;  ///< One more than the local rank whose slot holds the cause.
  std::atomic<bool> messages_failed;

  struct alignas(tuning::apart) StepBell {
    os::Doorbell bell;
  };
  /// By the parity of a collective's step, so that an old step wakes nobody in a new one.
  PerSequence<std::array<StepBell, 2>> step_bells;
};

class SharedStatus {
 public:
  static os::Fd create(int local_size);
  SharedStatus(const os::Fd& file, int local_size);

  [[nodiscard]] GroupSlot& group() const { return *reinterpret_cast<GroupSlot*>(memory_.data()); }
  [[nodiscard]] RankSlot& slot(int local_rank) const {
    return reinterpret_cast<RankSlot*>(memory_.data() + sizeof(GroupSlot))[local_rank];
  }

  /// Wakes every rank, whatever it waits for.
  void ring_all() const;

 private:
  os::Mapping memory_;
  int local_size_;
};

}  // namespace instep::detail
