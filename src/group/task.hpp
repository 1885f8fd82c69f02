// A call that may outlive the function that made it.
#pragma once

#include <atomic>
#include <exception>

#include "instep/detail/access.hpp"
#include "monitor/process_state.hpp"

namespace instep::detail {

/// Where the embedding language is, if this is one of its threads.
inline Site runtime_site_here() {
  return ProcessState::on_own_thread() ? Site{} : runtime().site();
}

class Task {
 public:
  /// On the thread that makes the call, whose place in the program it notes.
  Task(Call request, Completion completion);

  const Call call;

  [[nodiscard]] Site site() const { return with_source(runtime_site_, call); }
  /// Empty for a call from C++.
  [[nodiscard]] const Site& runtime_site() const { return runtime_site_; }

  /// Set by whoever runs the task, before set_done().
  int source = any_source;

  os::Doorbell& bell() { return bell_; }

  /// Acquire pairs with set_done(), for the outputs, the source and the error.
  [[nodiscard]] bool done() const { return done_.load(std::memory_order_acquire); }
  void rethrow() const;
  /// Runs the completion. Waiters wake only at set_done().
  void complete(std::exception_ptr error, const ProcessState& process_state);
  void set_done();

  /// Whether its queue has taken it up. Relaxed: the queue's lock orders it where that matters.
  [[nodiscard]] bool started() const { return started_.load(std::memory_order_relaxed); }
  void set_started() { started_.store(true, std::memory_order_relaxed); }

  void expect_unseen_wait();
  /// Whether the thread that took the call's future now sleeps as if on it.
  [[nodiscard]] bool seems_awaited() const;
  [[nodiscard]] bool seems_awaited_on_main_thread() const;
  /// Whether Ctrl-C was pressed while that thread could not have noticed.
  [[nodiscard]] bool interrupted() const;

 private:
  Site runtime_site_;
  Completion completion_;  // Kept to the end, since it may own what `call` points to.
  std::exception_ptr error_;
  std::atomic<bool> started_{false};
  std::atomic<bool> done_{false};
  os::Doorbell bell_;
  std::atomic<int> unseen_waiter_{0};  // A thread id. Relaxed throughout: it is only a hint.
  unsigned interrupts_;
};

}  // namespace instep::detail
