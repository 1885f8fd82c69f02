#include "group/call_queue.hpp"

#include "group/collective.hpp"
#include "monitor/wait.hpp"

namespace instep::detail {

/// The user's wait for a call that the queue's thread runs. That thread finds every obstacle.
class CallQueue::TaskWait final : public Wait {
 public:
  TaskWait(CallQueue& queue, const Task& task, Timeout timeout)
      : Wait({.members = queue.context_.group_state,
              .settings = queue.context_.settings,
              .timeout = timeout,
              .pace = Pace::sleep,
              .reports_delay = false}),
        queue_(queue),
        task_(task) {}

  std::optional<Failure> obstacle() override { return std::nullopt; }
  Awaited awaited() override {
    const std::uint64_t running = number();
    return {.ranks = queue_.context_.group_state.late_for(running), .stage = running};
  }
  std::string call() override { return describe(task_.call); }
  Site site() override { return task_.site(); }
  std::uint64_t number() override { return queue_.current(); }

 private:
  CallQueue& queue_;
  const Task& task_;
};

std::uint64_t CallQueue::take_number() {
  if (stopping_) context_.group_state.cause().raise();
  // Relaxed: peers read it only to name who is late.
  context_.group_state.own_slot().asked.store(++asked_, std::memory_order_relaxed);
  return asked_;
}

void CallQueue::run(const Call& call) {
  std::unique_lock lock(mutex_);
  if (busy_ || !queued_.empty()) {
    lock.unlock();
    const auto task = std::make_shared<Task>(call, nullptr);
    start(task);
    return wait(*task, no_timeout);
  }
  const std::uint64_t number = started_ = take_number();
  busy_ = true;
  lock.unlock();
  const std::unique_ptr<CallQueue, decltype([](CallQueue* queue) { queue->release(); })> turn(this);
  run_collective(context_, call, number, nullptr);
}

void CallQueue::release() {
  const std::scoped_lock lock(mutex_);
  busy_ = false;
  if (!queued_.empty() || stopping_) changed_.notify_all();
}

void CallQueue::start(const std::shared_ptr<Task>& task) {
  std::unique_lock lock(mutex_);
  if (!thread_.joinable() && !stopping_) thread_ = std::thread([this] { serve(); });
  const std::uint64_t number = take_number();
  queued_.push_back(task);
  newest_ = task;
  if (std::this_thread::get_id() != serving_) {
    lock.unlock();
    changed_.notify_all();
    return;
  }
  // A callback may wait for a call that it makes, as DDP's PowerSGD hook does, and this is the
  // thread that would have to run it.
  while (started_ < number) run_next(lock);
}

void CallQueue::serve() {
  ProcessState::mark_own_thread();
  std::unique_lock lock(mutex_);
  serving_ = std::this_thread::get_id();
  while (true) {
    changed_.wait(lock, [&] { return stopping_ || !queued_.empty(); });
    if (queued_.empty()) return;
    run_next(lock);
  }
}

void CallQueue::run_next(std::unique_lock<std::mutex>& lock) {
  changed_.wait(lock, [&] { return !busy_; });
  std::shared_ptr<Task> task = std::move(queued_.front());
  queued_.pop_front();
  const std::uint64_t number = ++started_;
  busy_ = true;
  lock.unlock();
  std::exception_ptr error;
  try {
    run_collective(context_, task->call, number, task.get());
  } catch (...) {
    error = std::current_exception();
  }
  release();
  task->finish(std::move(error), context_.group_state.process_state());
  task.reset();  // Outside the lock: the user's objects may go with it.
  lock.lock();
}

void CallQueue::wait(Task& task, Timeout timeout) {
  try {
    TaskWait(*this, task, timeout).until(task.bell(), [&] { return task.done(); });
  } catch (...) {
    // The group has ended, so the task is about to; its buffers are in use until it has.
    while (!task.done()) std::this_thread::sleep_for(std::chrono::microseconds(200));
    throw;
  }
  task.rethrow();
}

std::uint64_t CallQueue::current() {
  const std::scoped_lock lock(mutex_);
  return started_;
}

std::shared_ptr<Task> CallQueue::unfinished() {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Task> task = newest_.lock();
  lock.unlock();
  return task && !task->done() ? task : nullptr;
}

void CallQueue::stop() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  changed_.notify_all();
  std::thread thread = std::move(thread_);
  changed_.wait(lock, [&] { return !busy_; });
  lock.unlock();
  if (thread.joinable()) thread.join();
}

}  // namespace instep::detail
