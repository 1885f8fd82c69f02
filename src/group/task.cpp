#include "group/task.hpp"

#include "os/process.hpp"

namespace instep::detail {

Task::Task(Call request, Completion completion)
    : call(std::move(request)),
      runtime_site_(Participant::on_own_thread() ? Site{} : runtime().site()),
      completion_(std::move(completion)),
      interrupts_(runtime().interrupts()) {}

std::size_t Task::write_site(std::span<char> room) const {
  if (runtime_site_.text.empty()) return write_source(call, room);
  return runtime_site_.text.copy(room.data(), room.size());
}

void Task::rethrow() const {
  if (error_) std::rethrow_exception(error_);
}

void Task::finish(std::exception_ptr error, const Participant& participant) {
  error_ = std::move(error);
  if (completion_) {
    const Participant::Activity running = participant.activity();
    try {
      completion_(error_);
    } catch (...) {
      error_ = std::current_exception();
    }
  }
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

bool Task::interrupted() const {
  return unseen_waiter_.load(std::memory_order_relaxed) != 0 &&
         runtime().interrupts() != interrupts_;
}

}  // namespace instep::detail
