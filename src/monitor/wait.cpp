#include "monitor/wait.hpp"

#include <cstdio>
#include <thread>

#include "call/tuning.hpp"
#include "monitor/process_state.hpp"
#include "monitor/stall.hpp"

namespace instep::detail {

using Clock = std::chrono::steady_clock;

void warn(const std::string& text) { std::fputs(("instep: " + text + "\n").c_str(), stderr); }

bool spin_until(Ready ready, const ProcessState& process_state) {
  for (int left = process_state.crowded() ? 1 : tuning::spins; left > 0; --left) {
    if (ready()) return true;
    os::relax();
  }
  return false;
}

void Wait::until(os::Doorbell& bell, Ready ready, Pace pace) {
  if (pace == Pace::spin ? spin_until(ready, terms_.members.process_state()) : ready()) return;
  const auto start = Clock::now();
  while (pace == Pace::spin && Clock::now() - start < tuning::yield_time) {
    std::this_thread::yield();
    if (ready()) return;
  }

  interrupts_ = runtime().interrupts();
  Stall stall(*this);
  while (true) {
    const std::uint32_t ticket = bell.arm();
    // A peer may do its part and then go, so an obstacle counts only if it predates a failed look.
    const std::optional<Failure> found = obstacle();
    if (ready()) return;
    if (found) conclude(terms_.members, *found).raise();
    const auto waited = Clock::now() - start;
    stall.review(waited);
    std::chrono::nanoseconds nap = tuning::tick;
    if (pace == Pace::poll) nap = std::min(nap, waited / 4);
    bell.sleep(ticket, nap);
    if (ready()) return;
  }
}

Waiting Wait::waiting() {
  const int rank = terms_.members.me().rank;
  return {.rank = rank,
          .job_rank = terms_.members.identity(rank).job_rank,
          .group = terms_.members.name(),
          .call = call(),
          .site = site().text};
}

WaitMode Wait::mode() {
  return ProcessState::on_own_thread() ? WaitMode::background : WaitMode::blocking;
}

bool Wait::interrupted() {
  if (ProcessState::on_own_thread()) return false;
  return runtime().interrupted() ||
         (runtime().interrupts() != interrupts_ && runtime().holds_up_main_thread());
}

}  // namespace instep::detail
