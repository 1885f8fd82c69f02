// The one wait loop. It alone watches for failure, death, deadlock, deadline and Ctrl-C.
#pragma once

#include <optional>
#include <string>

#include "call/number.hpp"
#include "call/settings.hpp"
#include "diagnosis/absence.hpp"
#include "instep/detail/runtime.hpp"
#include "monitor/members.hpp"

namespace instep::detail {

struct Awaited {
  Ranks ranks = {};         ///< Those who have yet to make their call.
  bool any = false;         ///< Whether one of them is enough.
  std::uint64_t stage = 0;  ///< Changes when the wait has moved on.
  StreamHead head = {};     ///< If it is a device's stream that waits.
};

enum class Pace : std::uint8_t {
  spin,   ///< News is likely within microseconds.
  sleep,  ///< Another thread of this process does the work, and needs the core.
  poll,   ///< Nobody rings the bell.
};

/// Prints a line of instep's to the standard error.
void warn(const std::string& text);

/// How a wait begins: polls for some microseconds, or looks once if ranks outnumber cores.
bool spin_until(Ready ready, const ProcessState& process_state);

/// What is being waited for. The loop asks only once the wait has stalled.
class Wait {
 public:
  struct Terms {
    Members& members;
    const Settings& settings;
    Timeout timeout;
    Pace pace = Pace::spin;
    bool reports_delay = true;
  };

  explicit Wait(const Terms& terms) : terms_(terms) {}
  Wait(const Wait&) = delete;
  Wait& operator=(const Wait&) = delete;

  /// Returns once `ready()`. Whatever else ends the wait also ends the group, and is thrown.
  void until(os::Doorbell& bell, Ready ready, Pace pace);
  void until(os::Doorbell& bell, Ready ready) { until(bell, ready, terms_.pace); }

  [[nodiscard]] const Terms& terms() const { return terms_; }
  [[nodiscard]] Waiting waiting();

  /// Why the wait cannot end, unless it just has.
  virtual std::optional<Failure> obstacle() = 0;
  virtual Awaited awaited() = 0;
  virtual std::string call() = 0;
  virtual Site site() = 0;
  /// The first collective that a failure of this wait takes with it.
  virtual CallNumber number() { return 0; }
  /// Whether a signal handler that interrupted this wait is itself waiting.
  virtual void set_suspended(bool /*suspended*/) {}
  virtual WaitMode mode();
  virtual bool interrupted();

 protected:
  ~Wait() = default;

 private:
  Terms terms_;
  unsigned interrupts_ = 0;  // When the wait stalled.
};

}  // namespace instep::detail
