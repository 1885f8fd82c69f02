#include "os/doorbell.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <ctime>

namespace instep::os {

void Doorbell::sleep(std::uint32_t ticket, std::chrono::nanoseconds limit) {
  const timespec span{.tv_sec = limit.count() / std::nano::den,
                      .tv_nsec = limit.count() % std::nano::den};
  ::syscall(SYS_futex, &word_, FUTEX_WAIT, ticket, &span, nullptr, 0);
}

void Doorbell::wake(std::uint32_t seen) {
  // Adding one clears the bit and counts a ring; whoever loses this race is covered by the winner.
  // Relaxed: the word carries no data, and sleepers read the news with their own acquire.
  if (word_.compare_exchange_strong(seen, seen + 1, std::memory_order_relaxed)) {
    ::syscall(SYS_futex, &word_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }
}

}  // namespace instep::os
