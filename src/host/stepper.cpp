#include "host/stepper.hpp"

namespace instep::detail {

Pledge Stepper::exchange(const Pledge& pledge, Waiter& waiter, const Ranks& needed) {
  const std::uint64_t step = ++step_;
  const int seats = party_.arena.seats();
  Signal& mine = signal(party_.seat, step);
  mine.pledge = pledge;
  // Release publishes the pledge and the outbox, and says that the last step has been read.
  mine.step.store(step, std::memory_order_release);

  Pledge merged;
  const auto all_posted = [&] {
    merged = pledge;
    bool all = true;
    // No early exit: two ranks that disagree learn it even while a third is late.
    for (int seat = 0; seat < seats; ++seat) {
      if (seat == party_.seat) continue;
      const Signal& theirs = signal(seat, step);
      if (theirs.step.load(std::memory_order_acquire) != step) {  // Pairs with the release above.
        all = false;
        continue;
      }
      if (theirs.pledge.fingerprint != pledge.fingerprint) throw Disagreement();
      merged.merge(theirs.pledge);
    }
    return all;
  };
  os::Doorbell& bell = party_.arena.header().step_bells[step % 2].bell;
  if (!all_posted()) waiter.wait(bell, all_posted, [&] { return needed; });
  // Sleepers are woken by a rank that finds the step complete, not by each that arrives.
  bell.ring();
  os::prepare_to_write(&signal(party_.seat, step + 1));  // Everybody has finished reading it.
  return merged;
}

}  // namespace instep::detail
