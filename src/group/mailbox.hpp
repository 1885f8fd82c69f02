// A group's messages: who drives them forward, and how they are waited for.
#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "group/exchange.hpp"

namespace instep::detail {

/// A thread that waits for a message drives all of them. While none does, and some are open, a
/// thread of the mailbox's own does.
class Mailbox {
 public:
  explicit Mailbox(const Context& context) : context_(context), exchange_(context) {}
  Mailbox(const Mailbox&) = delete;
  Mailbox& operator=(const Mailbox&) = delete;
  ~Mailbox() { stop(); }

  /// Returns the sender, for a receive.
  int run(const Call& call);
  void start(const std::shared_ptr<Task>& task);
  void wait(Task& task, Timeout timeout);

  /// The oldest message with the tag of `receive` from any of `sources`, left where it is. If there
  /// is none and one of them is gone, throws PeerLostError. It is empty only if not `blocking`.
  std::optional<Envelope> probe(const Call& receive, const Ranks& sources, bool blocking);

  /// Ends all open messages with an error. Later ones are refused.
  void stop();

 private:
  class Driving;
  class MessageWait;

  /// Runs `change` on the exchange under the lock, then finishes the tasks that have ended.
  template <class Change>
  void update(Change change);
  bool try_at_once(const Call& call);
  void post(const std::shared_ptr<Task>& task);
  void drive(Task& task, Timeout timeout);
  /// Ends the messages that can no longer finish. Returns the ranks that are gone.
  std::vector<Departure> sweep();
  [[nodiscard]] bool has_ended() const;
  void serve();

  const Context& context_;
  std::mutex mutex_;
  std::condition_variable changed_;
  Exchange exchange_;
  int drivers_ = 0;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace instep::detail
