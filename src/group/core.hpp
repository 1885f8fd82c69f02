// A group: every call is validated and noted here, then queued or posted.
#pragma once

#include <memory>

#include "group/call_queue.hpp"
#include "group/mailbox.hpp"
#include "host/shared_pool.hpp"
#include "monitor/process_state.hpp"

namespace instep::detail {

class Core {
 public:
  /// In the order in which each depends on those before it.
  struct Parts {
    std::shared_ptr<ProcessState> process_state;
    Settings settings;
    Timeout timeout;
    std::vector<Ranks> hosts;
    std::unique_ptr<GroupState> group_state;
    PerSequence<std::unique_ptr<Engine>> engines;  ///< The first also has the links and counters.
  };

  /// The pointer's deleter is safe on any thread, and in a forked child.
  static std::shared_ptr<Core> create(Parts parts);

  explicit Core(Parts parts);
  Core(const Core&) = delete;
  Core& operator=(const Core&) = delete;
  ~Core();

  [[nodiscard]] const Parts& parts() const { return parts_; }
  [[nodiscard]] GroupState& group_state() const { return *parts_.group_state; }
  [[nodiscard]] Position me() const { return group_state().me(); }
  [[nodiscard]] std::int64_t handle() const { return handle_; }
  /// For buffers that instep or torch makes for this group's collectives.
  [[nodiscard]] const SharedPool& pool() const { return pool_; }
  CallQueue& queue(Sequence sequence) { return queues_[index_of(sequence)]; }
  [[nodiscard]] bool is_inherited() const { return generation_ != os::fork_generation(); }

  /// Returns the sender, for a receive.
  int run(const Call& call);
  std::shared_ptr<Task> start(Call call, Completion completion);
  void wait(Task& task, std::optional<Timeout> timeout);

  /// See Mailbox::probe.
  std::optional<Envelope> probe(const Ranks& sources, std::int64_t tag, bool blocking,
                                const CallOptions& options);
  std::int64_t add(int owner, int counter, std::int64_t amount, const CallOptions& options);
  /// See await_with_group.
  void await(os::Doorbell& bell, Ready ready, const CallOptions& options);
  /// Counts up from 0. Ranks that draw in the same collective get the same number.
  std::uint64_t draw_serial() { return serials_++; }

  /// Ends the group on every rank from its next collective on, and throws the cause.
  [[noreturn]] void fail(Failure failure);
  /// `how` completes a sentence about this rank, for the others' errors.
  void abort(const std::string& how) const;
  /// Finishes the queued collectives unless `error` ended the program, then leaves.
  void close(const std::string& error);

 private:
  class Entered;

  void check_process() const;
  void refuse_reentry(const Call& call) const;
  void admit(const Call& call);

  Parts parts_;
  unsigned generation_ = os::fork_generation();
  std::int64_t handle_ = 0;
  PerSequence<Context> contexts_;
  PerSequence<CallQueue> queues_;
  Mailbox mailbox_;
  SharedPool pool_;
  std::uint64_t serials_ = 0;
};

/// Returns the group's handle; see Access::group_with.
std::int64_t register_group(const std::shared_ptr<Core>& core);

}  // namespace instep::detail
