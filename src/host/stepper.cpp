#include "host/stepper.hpp"

namespace instep::detail {

CallDigest Stepper::exchange(const CallDigest& digest, Waiter& waiter, const Ranks& needed) {
  const std::uint64_t step = ++step_;
  const int local_size = arena_.local_size();
  Signal& mine = arena_.signal(local_.local_rank, step);
  mine.digest = digest;
  // Release publishes the digest and the outbox, and says that the last step has been read.
  mine.step.store(step, std::memory_order_release);

  CallDigest merged;
  const auto all_posted = [&] {
    merged = digest;
    bool all = true;
    // No early exit: two ranks that disagree learn it even while a third is late.
    for (int rank = 0; rank < local_size; ++rank) {
      if (rank == local_.local_rank) continue;
      const Signal& theirs = arena_.signal(rank, step);
      if (theirs.step.load(std::memory_order_acquire) != step) {  // Pairs with the release above.
        all = false;
        continue;
      }
      if (theirs.digest.fingerprint != digest.fingerprint) throw Disagreement();
      merged.merge(theirs.digest);
    }
    return all;
  };
  os::Doorbell& bell = bells_[step % 2].bell;
  if (!all_posted()) waiter.wait(bell, all_posted, [&] { return needed; });
  // Sleepers are woken by a rank that finds the step complete, not by each that arrives.
  bell.ring();
  os::prepare_to_write(
      &arena_.signal(local_.local_rank, step + 1));  // Everybody has finished reading it.
  return merged;
}

}  // namespace instep::detail
