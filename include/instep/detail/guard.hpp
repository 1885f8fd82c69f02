// Checks the calls of another backend, such as NCCL, without carrying their data.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "instep/detail/runtime.hpp"
#include "instep/detail/summary.hpp"
#include "instep/group.hpp"

namespace instep::detail {

/// What the guard compares of a call. Sizes count elements, as backends do not look at shapes.
struct GuardedCall {
  struct Part {
    DType dtype;
    std::uint64_t count;
  };

  Summary summary;
  std::uint64_t count = 0;  ///< Of the rank's own tensor, and of each block unless they are listed.
  std::vector<std::uint64_t> sends = {};    ///< By rank.
  std::vector<std::uint64_t> expects = {};  ///< By rank.
  std::vector<Part> coalesced = {};         ///< The tensors that follow the first.
  /// Whether the backend is like Gloo: waiting blocks the thread, and messages match by their tags.
  bool on_host = false;
  std::uint64_t stream = 0;  ///< The device's stream behind whose earlier work the call begins.
  Timeout timeout = no_timeout;
  Site site = {};
  std::string subject = {};  ///< What the call is for, such as a layer. It must be alike too.
};

/// Follows a call in its backend. Safe on any thread.
class Tracker {
 public:
  Tracker() = default;
  Tracker(const Tracker&) = delete;
  Tracker& operator=(const Tracker&) = delete;
  virtual ~Tracker() = default;

  /// What is known so far. Never waits.
  virtual bool finished() = 0;
  /// Asks the device, whose driver may hold the thread for as long as a call is stuck.
  virtual bool poll() { return finished(); }
  /// Gives `error` to whoever waits for the call outside the guard. It may run the user's
  /// callbacks.
  virtual void cancel(const std::exception_ptr& /*error*/) {}
};

class GuardedGroup;
struct PendingCall;

/// One for each rank, for all of its groups. Any failure is final, and reaches the whole job.
/// Whatever can wait throws that failure.
class Guard {
 public:
  using Ticket = std::shared_ptr<PendingCall>;
  using Ready = FunctionRef<bool()>;
  using Reading = std::shared_ptr<const void>;

  /// `job` holds all ranks, and serves nothing else. `abort_backends` runs once after a failure, on
  /// a thread of its own; the process ends if the calls in flight do not then finish.
  static std::unique_ptr<Guard> start(Group job, std::function<void()> abort_backends);

  Guard() = default;
  Guard(const Guard&) = delete;
  Guard& operator=(const Guard&) = delete;
  virtual ~Guard() = default;

  /// Local. The members add groups with equal lists of ranks in the same order.
  virtual std::shared_ptr<GuardedGroup> add_group(std::string name, std::vector<int> job_ranks) = 0;
  /// Local. The ranks that are about to make a group, for the one call in which they do.
  virtual std::shared_ptr<GuardedGroup> founders(std::string name, std::vector<int> job_ranks) = 0;

  /// Tells the peers of a call that is about to be launched, without waiting for them. Throws if it
  /// disagrees with one that they have told of.
  virtual Ticket begin(const std::shared_ptr<GuardedGroup>& group, GuardedCall&& call) = 0;
  /// The backend has refused the call. If the next one is the same, it counts as a second try.
  virtual void refuse(const Ticket& call) = 0;
  /// From now on the call's peers must live and be in time. Later work on `stream`, unless that is
  /// 0, comes after the call. A call may be watched again for a further stream.
  virtual void watch(const Ticket& call, std::shared_ptr<Tracker> tracker,
                     std::uint64_t stream) = 0;
  /// Says that this thread may wait for the call by means that instep cannot see.
  virtual void expect_unseen_wait(const Ticket& call) = 0;

  /// Returns once all peers have made the call alike, or `enough()`, which nudge() has looked at.
  virtual void await_agreement(const Ticket& call, Ready enough) = 0;
  virtual void nudge() = 0;
  /// Returns once `done()`, which is looked at after each wake().
  virtual void await(const Ticket& call, Ready done) = 0;
  virtual void wake() = 0;
  /// For a call that the backend has finished: returns once its output is known to be right.
  virtual void verify(const Ticket& call) = 0;
  /// For a call that the backend has failed: throws a better cause, if one turns up in a moment.
  virtual void explain(const Ticket& call) = 0;
  /// For a backend that is about to end the process: gives a verdict a moment to be printed.
  virtual void await_verdict() = 0;
  /// Hold the result while a backend's thread runs the user's callbacks, which may make any call.
  virtual std::shared_ptr<const void> begin_callbacks() = 0;

  /// Hold the result while this thread waits for a device; `stream` is the one that it waits for,
  /// or 0 if that is not known. Then end_read() throws if what the device has written may be wrong.
  virtual Reading begin_read(std::uint64_t stream) = 0;
  virtual void end_read() = 0;
  /// Throws if the job has failed.
  virtual void check() = 0;

  static bool is_agreed(const Ticket& call);
  static bool spans_hosts(const Ticket& call);

  /// Leaves the job, once a backend like Gloo has finished the collectives in its queue. Then
  /// nothing waits or is checked any more.
  virtual void close() = 0;
};

}  // namespace instep::detail
