// Numbers the collectives of one sequence, and runs them one at a time, in that order.
#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>

#include "group/context.hpp"
#include "group/task.hpp"

namespace instep::detail {

/// A blocking call runs on the caller's thread; the others on one that starts when first needed.
///
/// A callback may make calls, as DDP's PowerSGD hook does. It runs at once on a rank where its call
/// has already ended, and later on the others, so the time of those calls cannot be their order.
/// They go where they would be had the callback run when it was attached, as it does on NCCL. For
/// that, no later call starts while a callback runs.
class CallQueue {
 public:
  CallQueue(const Context& context, Sequence sequence) : context_(context), sequence_(sequence) {}
  CallQueue(const CallQueue&) = delete;
  CallQueue& operator=(const CallQueue&) = delete;
  ~CallQueue() { stop(); }

  void run(const Call& call);
  void start(const std::shared_ptr<Task>& task);
  void wait(Task& task, Timeout timeout);

  /// The call that is running, or ran last.
  CallNumber current();
  /// See Access::order_mark.
  std::function<void()> order_mark(bool known);

  /// The task that will run last, unless it is done.
  std::shared_ptr<Task> unfinished();
  /// Returns once all queued calls have ended. Later calls are refused.
  void stop();

 private:
  class TaskWait;
  using Lock = std::unique_lock<std::mutex>;

  /// The program's n-th call is {n, 0}. A call by a callback of the m-th, attached after the n-th
  /// was made, is {n, m}.
  using Order = std::pair<std::uint64_t, std::uint64_t>;
  struct Callback {
    const CallQueue* queue = nullptr;
    Order order = {};
  };
  static constinit thread_local Callback callback_;  // The innermost one on this thread.

  // These need the lock.
  void ask();
  CallNumber begin(Order order);
  void run_next(Lock& lock);
  void run_through(const Task& task, Lock& lock);

  [[noreturn]] void refuse_callback(const Task& task);
  bool callback_seems_blocked();
  void serve();
  void release();

  const Context& context_;
  const Sequence sequence_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::multimap<Order, std::shared_ptr<Task>> queued_;
  std::weak_ptr<Task> newest_;
  std::uint64_t made_ = 0;  // By the program, not by callbacks.
  std::uint64_t asked_ = 0;
  std::uint64_t started_ = 0;
  Order latest_;  // Of the call that started last.
  bool busy_ = false;
  int callbacks_ = 0;
  int callback_thread_ = 0;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace instep::detail
