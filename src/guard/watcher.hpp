// The guard's thread. It follows the calls in flight, and ends them all when one cannot finish.
#pragma once

#include <map>
#include <thread>

#include "guard/call_wait.hpp"
#include "guard/poller.hpp"
#include "guard/release.hpp"

namespace instep::detail {

class Watcher {
 public:
  Watcher(const GuardContext& context, std::function<void()> abort_backends);
  Watcher(const Watcher&) = delete;
  Watcher& operator=(const Watcher&) = delete;
  ~Watcher();

  /// See Guard::watch.
  void add(const Guard::Ticket& call, std::shared_ptr<Tracker> tracker, std::uint64_t stream);
  /// For notices that wait to be sent.
  void wake() { bell_.ring(); }
  /// While a copy exists, one of the user's threads is waiting for a device.
  [[nodiscard]] Guard::Reading reading() const { return readers_; }

  /// Whether the failure has been printed. Relaxed: it guards no data.
  [[nodiscard]] bool has_warned() const { return has_warned_.load(std::memory_order_relaxed); }
  /// A call that a backend like Gloo has yet to finish, if there is one.
  std::pair<Guard::Ticket, std::shared_ptr<Tracker>> unfinished_on_host();

  /// Returns whether the backends have finished every call.
  bool stop();

 private:
  class HeadWait;

  struct Entry {
    Guard::Ticket call;
    std::shared_ptr<Tracker> tracker;
    std::uint64_t stream;
    std::uint64_t position;
    bool is_first;  ///< Of its call's entries. That one reports a delay.

    [[nodiscard]] bool is_vouched_for() const;
    [[nodiscard]] bool is_over() const { return is_vouched_for() && tracker->finished(); }
  };

  /// Calls that finish in order: those that hold up one stream, or else those of one series.
  struct Queue {
    std::deque<Entry> entries;
    Instant moved;  ///< When the first entry became the first.
    std::unique_ptr<HeadWait> wait;
  };

  void serve(const std::stop_token& stop);
  void look();
  void sweep();
  void look_for_loss(const std::vector<Departure>& gone);
  void review(Queue& queue);
  void end_job();

  const GuardContext& context_;
  std::function<void()> abort_backends_;
  const Guard::Reading readers_ = std::make_shared<char>();
  os::Doorbell bell_;

  std::mutex mutex_;
  std::vector<Entry> added_;
  std::deque<Entry> on_host_;  // Collectives, oldest first.
  std::atomic<bool> has_warned_{false};

  // Only the thread uses these, until it has been joined.
  std::map<std::uint64_t, Queue> queues_;
  std::map<int, Instant> gone_since_;
  std::optional<Poller> poller_;
  std::optional<Release> release_;

  std::jthread thread_;
};

/// The error for those of `gone`, which are ranks of the job, that take part in `call` and
/// that `matters` holds for.
std::optional<Failure> loss_in(const PendingCall& call, const std::vector<Departure>& gone,
                               FunctionRef<bool(const Departure&)> matters);

}  // namespace instep::detail
