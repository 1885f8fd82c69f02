#include "host/stage_writer.hpp"

#include <algorithm>
#include <atomic>

#include "call/tuning.hpp"
#include "kernels/copy.hpp"

namespace instep::detail {

void StageWriter::write(std::span<const std::byte> from, std::byte* to) {
  using Clock = std::chrono::steady_clock;
  constexpr std::size_t run = tuning::timed_run;
  if (from.size() < 2 * run) {
    kernels::copy_bytes(from, to);
    return;
  }
  if (writes_++ % tuning::writes_between_timings == 0) {
    const auto start = Clock::now();
    kernels_.copy_past_cache(to, from.data(), run);
    const auto between = Clock::now();
    kernels::copy_bytes(from.subspan(run, run), to + run);
    std::atomic_thread_fence(std::memory_order_seq_cst);  // Only so that the stores are timed.
    weigh(Clock::now() - between, between - start);
    from = from.subspan(2 * run);
    to += 2 * run;
  }
  if (bypasses_cache()) {
    kernels_.copy_past_cache(to, from.data(), from.size());
  } else {
    kernels::copy_bytes(from, to);
  }
}

void StageWriter::weigh(std::chrono::nanoseconds plain, std::chrono::nanoseconds non_temporal) {
  const bool wins = plain > non_temporal * tuning::non_temporal_margin;
  votes_ = std::clamp(votes_ + (wins ? 1 : -1), 0, most_votes);
}

}  // namespace instep::detail
