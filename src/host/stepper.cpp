#include "host/stepper.hpp"

namespace instep::detail {

Stepper::Posted Stepper::exchange(const CallDigest& digest, Sources sources, Waiter& waiter,
                                  const Ranks& needed) {
  constexpr std::uint64_t kinds = 4;  // Of Sources.
  const std::uint64_t step = ++step_;
  const int local_size = arena_.local_size();
  Signal& mine = arena_.signal(local_.local_rank, step);
  mine.digest = digest;
  // Release publishes the digest and the outbox, and says that the last step has been read.
  mine.step.store((step * kinds) | static_cast<std::uint64_t>(sources), std::memory_order_release);

  const auto has_posted = [&](int rank) {
    const Signal& theirs = arena_.signal(rank, step);
    // Acquire pairs with the release above.
    if (theirs.step.load(std::memory_order_acquire) / kinds != step) return false;
    if (theirs.digest.fingerprint != digest.fingerprint) throw Disagreement();
    return true;
  };
  const auto all_posted = [&] {
    bool all = true;
    // No early exit: two ranks that disagree learn it even while a third is late.
    for (int rank = 0; rank < local_size; ++rank) {
      if (rank != local_.local_rank && !has_posted(rank)) all = false;
    }
    return all;
  };
  os::Doorbell& bell = bells_[step % 2].bell;
  if (!all_posted()) waiter.wait(bell, all_posted, [&] { return needed; });
  CallDigest merged = digest;
  auto all_sources = static_cast<std::uint64_t>(sources);
  for (int rank = 0; rank < local_size; ++rank) {
    if (rank == local_.local_rank) continue;
    const Signal& theirs = arena_.signal(rank, step);
    merged.merge(theirs.digest);
    all_sources |= theirs.step.load(std::memory_order_relaxed) % kinds;  // Acquired above.
  }
  // Sleepers are woken by a rank that finds the step complete, not by each that arrives.
  bell.ring();
  os::prepare_to_write(
      &arena_.signal(local_.local_rank, step + 1));  // Everybody has finished reading it.
  return {merged, static_cast<Sources>(all_sources)};
}

void Stepper::await_failure(Waiter& waiter) {
  while (true) {
    waiter.wait(bells_[0].bell, [] { return false; }, [&] { return local_.ranks; });
  }
}

}  // namespace instep::detail
