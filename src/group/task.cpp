#include "group/task.hpp"

#include <unistd.h>

#include "os/process.hpp"

namespace instep::detail {

Task::Task(Call request, Completion completion)
    : call(std::move(request)),
      runtime_site_(runtime_site_here()),
      completion_(std::move(completion)),
      interrupts_(runtime().interrupts()) {}

void Task::rethrow() const {
  if (error_) std::rethrow_exception(error_);
}

void Task::complete(std::exception_ptr error, const ProcessState& process_state) {
  error_ = std::move(error);
  if (completion_) {
    const ProcessState::Activity running = process_state.activity();
    try {
      completion_(error_);
    } catch (...) {
      error_ = std::current_exception();
    }
  }
}

void Task::set_done() {
  done_.store(true, std::memory_order_release);  // See done().
  bell_.ring();
}

void Task::expect_unseen_wait() {
  unseen_waiter_.store(os::thread_id(), std::memory_order_relaxed);
}

bool Task::seems_awaited() const {
  const int thread = unseen_waiter_.load(std::memory_order_relaxed);
  return thread != 0 && os::sleeps_without_limit(thread);
}

bool Task::seems_awaited_on_main_thread() const {
  return unseen_waiter_.load(std::memory_order_relaxed) == ::getpid() && seems_awaited();
}

bool Task::interrupted() const {
  return unseen_waiter_.load(std::memory_order_relaxed) != 0 &&
         runtime().interrupts() != interrupts_;
}

}  // namespace instep::detail
