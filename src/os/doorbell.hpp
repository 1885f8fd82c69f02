// A futex on which threads of any process sleep until there is news.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

namespace instep::os {

/// A sleeper calls arm(), looks once more for its news, and then sleeps. A ringer publishes the
/// news and then rings. Zeroed memory is a valid Doorbell.
class Doorbell {
 public:
  std::uint32_t arm() {
    // Relaxed, as the fence orders it: with ring()'s fence, either the ringer sees this bit or
    // the sleeper sees the news.
    const std::uint32_t ticket = word_.fetch_or(armed, std::memory_order_relaxed) | armed;
    std::atomic_thread_fence(std::memory_order_seq_cst);
    return ticket;
  }

  /// Returns after a ring, a signal or `limit`.
  void sleep(std::uint32_t ticket, std::chrono::nanoseconds limit);

  /// Makes no system call unless somebody sleeps.
  void ring() {
    std::atomic_thread_fence(std::memory_order_seq_cst);  // Pairs with the one in arm().
    const std::uint32_t seen = word_.load(std::memory_order_relaxed);
    if ((seen & armed) != 0) wake(seen);
  }

 private:
  static constexpr std::uint32_t armed = 1;  // The other bits count rings.

  void wake(std::uint32_t seen);

  std::atomic<std::uint32_t> word_{0};
};

/// Tells the CPU that this thread is polling.
inline void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

/// Starts to take a cache line from the other cores, so that a later store finds it here.
inline void prepare_to_write(const void* address) {
#ifdef __x86_64__
  asm volatile("prefetchw %0" : : "m"(*static_cast<const char*>(address)));  // A no-op on old CPUs.
#else
  __builtin_prefetch(address, 1);
#endif
}

}  // namespace instep::os
