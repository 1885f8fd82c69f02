// The slow side of the wait loop: what is checked and said while a wait lasts.
#pragma once

#include <optional>

#include "call/tuning.hpp"
#include "monitor/wait.hpp"

namespace instep::detail {

class Stall {
 public:
  explicit Stall(Wait& wait);
  Stall(const Stall&) = delete;
  Stall& operator=(const Stall&) = delete;
  ~Stall();

  /// Called after each look that found the wait unfinished. Throws if it must end.
  void review(Seconds waited);

 private:
  void post(Seconds waited);
  void withdraw() const;
  void look_for_deadlock(Seconds waited);
  void report_delay(Seconds waited);
  std::vector<PeerState> late_ranks();
  [[noreturn]] void fail(Failure failure);

  Wait& wait_;
  Members& members_;
  Stall* outer_;  // The wait of this thread that a signal handler has interrupted, if any.
  std::optional<Waiting> waiting_;
  WaitReport report_;
  Seconds next_signal_check_{0.01};
  Seconds next_post_{0.1};
  Seconds next_look_ = tuning::between_inquiries(static_cast<std::size_t>(members_.me().size)) / 2;
  Seconds next_delay_report_ = wait_.terms().settings.report_after;
  std::optional<Deadlock> suspected_;
  Seconds suspected_since_{};
  int times_crossed_ = 0;
  bool warned_ = false;
};

}  // namespace instep::detail
