#include "host/stage_writer.hpp"

#include <algorithm>
#include <atomic>

#include "call/tuning.hpp"
#include "kernels/copy.hpp"

namespace instep::detail {

void StageWriter::write(std::span<const std::byte> from, std::byte* to) {
  using Clock = std::chrono::steady_clock;
  constexpr std::size_t run = tuning::timed_run;
  if (from.size() < run) return copy(from, to, false);
  if (const unsigned turn = writes_++ % tuning::writes_between_timings; turn < 2) {
    // A source that comes from memory would hide the difference.
    for (std::size_t at = 0; at < run; at += tuning::cache_line) {
      [[maybe_unused]] const volatile std::byte read = from[at];
    }
    std::atomic_thread_fence(
        std::memory_order_seq_cst);  // Only so that earlier stores are not timed.
    const auto start = Clock::now();
    copy(from.first(run), to, turn == 0);
    std::atomic_thread_fence(std::memory_order_seq_cst);  // Only so that the stores are timed.
    const std::chrono::nanoseconds taken = Clock::now() - start;
    if (turn == 1) weigh(taken, last_run_);
    last_run_ = taken;
    from = from.subspan(run);
    to += run;
  }
  copy(from, to, bypasses_cache());
}

void StageWriter::copy(std::span<const std::byte> from, std::byte* to, bool past_cache) const {
  if (past_cache) return kernels_.copy_past_cache(to, from.data(), from.size());
  kernels::copy_bytes(from, to);
}

void StageWriter::weigh(std::chrono::nanoseconds plain, std::chrono::nanoseconds non_temporal) {
  const bool wins = plain > non_temporal * margin_;
  votes_ = std::clamp(votes_ + (wins ? 1 : -1), 0, most_votes);
}

}  // namespace instep::detail
