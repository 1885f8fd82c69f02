// Keeps the calls that several threads make on one backend in the order of their entry.
#pragma once

#include <atomic>
#include <thread>

#include "instep/detail/guard.hpp"

namespace instep::adapter {

struct Turns {
  std::atomic<std::uint64_t> taken{0};
  std::atomic<std::uint64_t> ended{0};
};

/// Lasts from a call's entry until the backend has it.
class Turn {
 public:
  Turn(Turns& turns, detail::Guard& guard) : turns_(turns), number_(turns.taken++) {
    if (turns_.ended < number_) detail::runtime().unlocked([&] { await(guard); });
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() {
    std::uint64_t seen = turns_.ended;
    while (seen <= number_ && !turns_.ended.compare_exchange_weak(seen, number_ + 1)) {
    }
  }

  /// If so, this call must not wait for its peers before its launch.
  [[nodiscard]] bool holds_up_another() const { return turns_.taken > number_ + 1; }

 private:
  /// A call that keeps its turn for a second is blocked inside the backend, and has its place
  /// there. That second is counted in naps, since the whole process may have been stopped.
  void await(detail::Guard& guard) const {
    constexpr int most_naps = 5000;
    std::uint64_t seen = turns_.ended;
    for (int naps = 0; seen < number_ && naps < most_naps * static_cast<int>(number_ - seen);) {
      guard.nudge();
      std::this_thread::sleep_for(std::chrono::microseconds(200));
      const std::uint64_t before = std::exchange(seen, turns_.ended.load());
      naps = before == seen ? naps + 1 : 0;
    }
  }

  Turns& turns_;
  const std::uint64_t number_;
};

}  // namespace instep::adapter
