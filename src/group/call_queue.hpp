// Numbers a group's collectives and runs them one at a time, in that order.
#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>

#include "group/context.hpp"
#include "group/task.hpp"

namespace instep::detail {

/// A blocking call runs on the caller's thread; the others on one that starts when first needed.
class CallQueue {
 public:
  explicit CallQueue(const Context& context) : context_(context) {}
  CallQueue(const CallQueue&) = delete;
  CallQueue& operator=(const CallQueue&) = delete;
  ~CallQueue() { stop(); }

  void run(const Call& call);
  void start(const std::shared_ptr<Task>& task);
  void wait(Task& task, Timeout timeout);

  /// The number of the call that is running, or ran last.
  std::uint64_t current();
  /// The newest task, unless it is done.
  std::shared_ptr<Task> unfinished();
  /// Returns once all queued calls have ended. Later calls are refused.
  void stop();

 private:
  class TaskWait;

  /// Both need the lock.
  std::uint64_t take_number();
  void run_next(std::unique_lock<std::mutex>& lock);

  void serve();
  void release();

  const Context& context_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::shared_ptr<Task>> queued_;
  std::weak_ptr<Task> newest_;
  std::uint64_t asked_ = 0;
  std::uint64_t started_ = 0;
  bool busy_ = false;
  bool stopping_ = false;
  std::thread thread_;
  std::thread::id serving_;
};

}  // namespace instep::detail
