// The step, from which every collective on a host is made: write, post, wait for all, read.
#pragma once

#include "host/meeting.hpp"

namespace instep::detail {

/// Steps alternate between two stages. A rank writes for step s + 2 only after all have posted
/// s + 1, which each does after reading s; so nothing is overwritten while it is being read.
class Stepper {
 public:
  explicit Stepper(const Party& party) : party_(party) {}

  /// Where to put `bytes` for the next step.
  [[nodiscard]] std::byte* outbox(std::size_t bytes) const {
    return place(party_.seat, step_ + 1, bytes);
  }

  /// Posts the outbox and waits for all seats. Returns their pledges, merged.
  Pledge exchange(const Pledge& pledge, Waiter& waiter, const Ranks& needed);

  /// The `bytes` that `seat` posted at the latest step.
  [[nodiscard]] const std::byte* inbox(int seat, std::size_t bytes) const {
    return place(seat, step_, bytes);
  }

  [[nodiscard]] std::size_t longest_of(int seat) const {
    return signal(seat, step_).pledge.longest;
  }

 private:
  [[nodiscard]] Signal& signal(int seat, std::uint64_t step) const {
    return party_.arena.seat(seat).signals[step % 2];
  }

  [[nodiscard]] std::byte* place(int seat, std::uint64_t step, std::size_t bytes) const {
    return bytes <= sizeof(Signal::payload) ? signal(seat, step).payload.data()
                                            : party_.arena.stage(seat, step);
  }

  const Party& party_;
  std::uint64_t step_ = 0;
};

}  // namespace instep::detail
