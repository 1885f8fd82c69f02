#include "group/call_queue.hpp"

#include "diagnosis/patience.hpp"
#include "diagnosis/words.hpp"
#include "group/collective.hpp"
#include "monitor/wait.hpp"
#include "os/process.hpp"

namespace instep::detail {

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): constinit runs no code.
constinit thread_local CallQueue::Callback CallQueue::callback_;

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

  [[nodiscard]] bool must_overtake() const { return must_overtake_; }

  std::optional<Failure> obstacle() override {
    const GroupState& group_state = queue_.context_.group_state;
    if (os::on_main_thread()) {
      const CallNumber running = number();
      group_state.note_threads();
      if (const auto other = group_state.crossed_by(running, [&] { return site().in_backward; })) {
        group_state.note_mismatch(running, *other);
      }
    }
    const auto now = std::chrono::steady_clock::now();
    if (now - callback_ran_ > tuning::tick) {
      if (!queue_.callback_seems_blocked()) callback_ran_ = now;
      must_overtake_ = now - callback_ran_ > patience::for_a_callback;
    }
    return std::nullopt;
  }
  Awaited awaited() override {
    const CallNumber running = number();
    return {.ranks = queue_.context_.group_state.late_for(running), .stage = running};
  }
  std::string call() override { return describe(task_.call); }
  Site site() override { return task_.site(); }
  CallNumber number() override { return queue_.current(); }

 private:
  CallQueue& queue_;
  const Task& task_;
  std::chrono::steady_clock::time_point callback_ran_ = std::chrono::steady_clock::now();
  bool must_overtake_ = false;
};

void CallQueue::ask() {
  if (stopping_) context_.group_state.cause().raise();
  context_.group_state.note_asked(number_of(index_of(sequence_), ++asked_));
}

CallNumber CallQueue::begin(Order order) {
  latest_ = order;
  busy_ = true;
  return number_of(index_of(sequence_), ++started_);
}

void CallQueue::run(const Call& call) {
  Lock lock(mutex_);
  if (busy_ || callbacks_ > 0 || !queued_.empty()) {
    lock.unlock();
    const auto task = std::make_shared<Task>(call, nullptr);
    start(task);
    return wait(*task, no_timeout);
  }
  ask();
  const CallNumber number = begin({++made_, 0});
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
  Lock lock(mutex_);
  if (!thread_.joinable() && !stopping_) thread_ = std::thread([this] { serve(); });
  if (callback_.queue != this) {
    ask();
    queued_.emplace(Order{++made_, 0}, task);
    newest_ = task;
    lock.unlock();
    return changed_.notify_all();
  }
  if (callback_.order < latest_) {
    lock.unlock();
    refuse_callback(*task);
  }
  ask();
  queued_.emplace(callback_.order, task);
  run_through(*task, lock);  // The callback may wait for it by means that instep cannot see.
}

void CallQueue::refuse_callback(const Task& task) {
  GroupState& group_state = context_.group_state;
  const int rank = group_state.me().rank;
  conclude(group_state,
           {.kind = Failure::Kind::mismatch,
            .message = "a future's callback on " + rank_list({rank}) + " called " +
                       describe(task.call) + " of " + quoted_group(group_state.name()) +
                       " after later calls had started, so the ranks' orders may differ. Attach "
                       "such a callback before the next call is made, and let it wait only for its "
                       "own calls; or give it a group of its own.",
            .ranks = {rank}})
      .raise();
}

std::function<void()> CallQueue::order_mark(bool known) {
  const std::scoped_lock lock(mutex_);
  // `this` is only compared, so the mark may outlive the queue.
  return [this, position = known ? made_ : 0] {
    if (callback_.queue == this) callback_.order.first = position;
  };
}

void CallQueue::serve() {
  ProcessState::mark_own_thread();
  Lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return queued_.empty() ? stopping_ : !busy_ && callbacks_ == 0; });
    if (queued_.empty()) return;
    run_next(lock);
  }
}

void CallQueue::run_through(const Task& task, Lock& lock) {
  while (true) {
    changed_.wait(lock, [&] { return !busy_; });
    if (task.started()) return;
    run_next(lock);
  }
}

void CallQueue::run_next(Lock& lock) {
  auto next = queued_.extract(queued_.begin());
  Task& task = *next.mapped();
  const auto [position, parent] = next.key();
  const CallNumber number = begin(next.key());
  task.set_started();
  lock.unlock();
  std::exception_ptr error;
  try {
    run_collective(context_, task.call, number, &task);
  } catch (...) {
    error = std::current_exception();
  }

  lock.lock();
  busy_ = false;
  ++callbacks_;
  callback_thread_ = os::thread_id();
  lock.unlock();
  const Callback outer =
      std::exchange(callback_, {this, {position, parent == 0 ? position : parent}});
  task.complete(std::move(error), context_.group_state.process_state());
  callback_ = outer;

  lock.lock();
  --callbacks_;
  lock.unlock();
  changed_.notify_all();
  task.set_done();
  next = {};  // Outside the lock: the user's objects may go with it.
  lock.lock();
}

bool CallQueue::callback_seems_blocked() {
  Lock lock(mutex_);
  const int thread = !busy_ && callbacks_ > 0 ? callback_thread_ : 0;
  lock.unlock();
  return thread != 0 && os::sleeps_without_limit(thread);
}

void CallQueue::wait(Task& task, Timeout timeout) {
  const auto run_here = [&] {
    Lock lock(mutex_);
    run_through(task, lock);
  };
  if (callback_.queue == this) run_here();
  try {
    while (!task.done()) {
      TaskWait wait(*this, task, timeout);
      wait.until(task.bell(),
                 [&] { return task.done() || (wait.must_overtake() && !task.started()); });
      if (!task.done()) run_here();
    }
  } catch (...) {
    // The group has ended, so the task is about to; its buffers are in use until it has.
    if (callback_seems_blocked()) run_here();
    while (!task.done()) std::this_thread::sleep_for(std::chrono::microseconds(200));
    throw;
  }
  task.rethrow();
}

CallNumber CallQueue::current() {
  const std::scoped_lock lock(mutex_);
  return number_of(index_of(sequence_), started_);
}

std::shared_ptr<Task> CallQueue::unfinished() {
  Lock lock(mutex_);
  const std::shared_ptr<Task> task = newest_.lock();
  lock.unlock();
  return task && !task->done() ? task : nullptr;
}

void CallQueue::stop() {
  Lock lock(mutex_);
  stopping_ = true;
  changed_.notify_all();
  std::thread thread = std::move(thread_);
  changed_.wait(lock, [&] { return !busy_; });
  lock.unlock();
  if (thread.joinable()) thread.join();
}

}  // namespace instep::detail
