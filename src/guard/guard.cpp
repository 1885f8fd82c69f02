#include "instep/detail/guard.hpp"

#include "diagnosis/patience.hpp"
#include "group/core.hpp"
#include "guard/watcher.hpp"

namespace instep::detail {
namespace {

/// A backend's own thread waits in a callback, while the user's go on.
class BackgroundWait final : public CallWait {
 public:
  using CallWait::CallWait;

  WaitMode mode() override { return WaitMode::background; }
  bool interrupted() override { return false; }
};

std::uint64_t key_of(const Ranks& job_ranks) {
  std::uint64_t key = 0;
  for (const int rank : job_ranks) key = hash_with(key, static_cast<std::uint64_t>(rank));
  return key;
}

class JobGuard final : public Guard {
 public:
  JobGuard(Group job, std::function<void()> abort_backends)
      : job_(std::move(job)),
        core_(Access::core(job_)),
        matcher_(core_.group_state(), *core_.parts().engines.front()),
        context_{core_.group_state(), core_.parts().settings, matcher_},
        watcher_(context_, std::move(abort_backends)) {}
  JobGuard(const JobGuard&) = delete;
  JobGuard& operator=(const JobGuard&) = delete;
  ~JobGuard() override { close(); }

  std::shared_ptr<GuardedGroup> add_group(std::string name, Ranks job_ranks) override {
    // torch's names will not do: a split group's may differ between its members.
    const std::uint64_t members = key_of(job_ranks);
    const std::scoped_lock lock(mutex_);
    return std::make_shared<GuardedGroup>(context_.job, std::move(name), std::move(job_ranks),
                                          hash_with(members, ++groups_with_[members]));
  }

  std::shared_ptr<GuardedGroup> founders(std::string name, Ranks job_ranks) override {
    const std::uint64_t key = key_of(job_ranks);
    return std::make_shared<GuardedGroup>(context_.job, std::move(name), std::move(job_ranks), key);
  }

  Ticket begin(const std::shared_ptr<GuardedGroup>& group, GuardedCall&& call) override {
    if (context_.has_failed()) check();
    context_.job.process_state().board().note_call(call.summary, group->name());
    // Even during a dispute, whose message may be waiting for this very call.
    Ticket ticket = matcher_.open(std::make_shared<PendingCall>(group, std::move(call)));
    // A backend like Gloo costs far more than a packet, and its result would wait for the notice.
    if (matcher_.has_unsent() && ticket->call.on_host) matcher_.exchange();
    if (matcher_.has_unsent() || ticket->is_tallied()) watcher_.wake();
    check();
    return ticket;
  }

  void refuse(const Ticket& call) override { matcher_.refuse(call); }

  void watch(const Ticket& call, std::shared_ptr<Tracker> tracker, std::uint64_t stream) override {
    if (!is_closed()) watcher_.add(call, std::move(tracker), stream);
  }

  void expect_unseen_wait(const Ticket& call) override {
    call->unseen_waiter.store(os::thread_id(), std::memory_order_relaxed);
  }

  void await_agreement(const Ticket& call, Ready enough) override {
    wait_for_peers<CallWait>(call, enough);
  }

  void nudge() override { context_.job.own_slot().bell.ring(); }

  void await(const Ticket& call, Ready done) override {
    if (matcher_.has_unsent() && !is_closed()) matcher_.exchange();
    CallWait(context_, call, Pace::sleep, no_timeout, false).until(bell_, done);
  }

  void wake() override { bell_.ring(); }

  void verify(const Ticket& call) override {
    if (!call->receives()) return;
    wait_for_peers<BackgroundWait>(call, [] { return false; });
  }

  void explain(const Ticket& call) override {
    patience::await(patience::for_a_cause, [&] {
      if (is_closed()) return true;
      const std::vector<Departure> gone = context_.job.departures(context_.job.everyone());
      matcher_.exchange();
      check();
      const auto loss = loss_in(*call, gone, [&](const Departure& peer) {
        return call->is_message() || !matcher_.has_said_farewell(peer.job_rank);
      });
      if (loss) conclude(context_.job, *loss).raise();
      return false;
    });
  }

  void await_verdict() override {
    patience::await(patience::for_a_cause, [&] { return is_closed() || watcher_.has_warned(); });
  }

  std::shared_ptr<const void> begin_callbacks() override {
    return context_.job.process_state().activity();
  }

  Reading begin_read(std::uint64_t stream) override {
    if (is_closed()) return nullptr;
    if (matcher_.has_unagreed() || matcher_.has_unsent()) matcher_.exchange();
    check();
    // The read would wait for these anyway, and here the wait can be seen and ended.
    while (stream != 0 && matcher_.has_unagreed() && !is_closed()) {
      const Ticket call = matcher_.first_holding_up(stream);
      if (!call) break;
      await_agreement(call, [&] { return call->is_refused(); });
    }
    return watcher_.reading();
  }

  void end_read() override {
    await_finished_calls();
    await_peers_of_roots();
    check();  // An abort lets the read return, with whatever the memory held.
  }

  void check() override {
    for (; !is_closed() && (context_.has_failed() || matcher_.has_dispute()); pause()) {
      matcher_.exchange();
      if (const auto failure = context_.failure()) conclude(context_.job, *failure).raise();
    }
  }

  void close() override {
    if (is_closed()) return;
    const bool is_orderly = runtime().current_error().empty();
    if (is_orderly) runtime().unlocked([&] { await_queued_calls(); });
    if (closed_.exchange(true, std::memory_order_relaxed)) return;  // See is_closed().
    runtime().unlocked([&] {
      matcher_.leave(watcher_.stop());
      // A peer that is stopped needs these when it goes on, or it would take this rank for lost.
      const Seconds limit = is_orderly ? Seconds(matcher_.timeout()) : patience::at_leaving;
      const Instant began = Instant::clock::now();
      for (const unsigned presses = runtime().interrupts();; pause()) {
        matcher_.exchange();
        if (!owes_notices() || runtime().interrupts() != presses) break;
        if (Seconds(Instant::clock::now() - began) > limit) break;
      }
    });
    Access::close(job_);
  }

 private:
  static void pause() { std::this_thread::sleep_for(std::chrono::milliseconds(1)); }

  /// Relaxed: it guards no data, and waits look at it again.
  [[nodiscard]] bool is_closed() const { return closed_.load(std::memory_order_relaxed); }

  template <class Kind>
  void wait_for_peers(const Ticket& call, Ready enough) {
    const auto ready = [&] {
      if (is_closed()) return true;
      if (!call->is_agreed() || matcher_.has_unsent()) matcher_.exchange();
      return call->is_agreed() || enough();
    };
    if (ready()) return;
    // Only a peer's notice rings the bell, and a backend may buffer a message without one.
    const bool may_end_alone = call->call.summary.operation == Operation::send;
    Kind(context_, call, may_end_alone ? Pace::poll : Pace::spin, no_timeout, false)
        .until(context_.job.own_slot().bell, ready);
  }

  /// Gloo finishes them before its group ends, and the peers count on that.
  void await_queued_calls() {
    try {
      while (!context_.has_failed()) {
        const auto [call, tracker] = watcher_.unfinished_on_host();
        if (!call) return;
        await(call, [&tracker = tracker] { return tracker->finished(); });
      }
    } catch (const Error&) {        // NOLINT(bugprone-empty-catch): the watcher prints it.
    } catch (const Interrupted&) {  // NOLINT(bugprone-empty-catch): likewise.
    }
  }

  /// Across hosts, a call's data may come before the notice that shows it to be wrong.
  void await_finished_calls() {
    for (bool waited = true; waited && matcher_.has_unagreed() && !is_closed();) {
      waited = false;
      for (const auto& [call, tracker] : matcher_.first_of_each_series(true)) {
        if (!tracker->poll()) continue;
        await_agreement(call, [&call = call] { return call->is_refused(); });
        waited = true;
      }
    }
  }

  /// A root that should have been a receiver reads its own values. Only a peer's notice shows that,
  /// but a backend may buffer a root's data while its peers are busy, so the wait is a short one.
  void await_peers_of_roots() {
    if (!matcher_.has_unagreed() || is_closed()) return;
    const Instant end = Instant::clock::now() + patience::for_word;
    for (const auto& [call, tracker] : matcher_.first_of_each_series(false)) {
      if (call->is_message() || !spans_hosts(call) || !tracker->poll()) continue;
      if (call->was_awaited.exchange(true, std::memory_order_relaxed)) continue;
      await_agreement(call, [&] { return Instant::clock::now() > end; });
    }
  }

  bool owes_notices() {
    if (!matcher_.has_unsent() || context_.has_failed()) return false;
    return std::ranges::any_of(context_.job.everyone(), [&](int rank) {
      return matcher_.has_unsent_for(rank) && context_.job.departures({rank}).empty();
    });
  }

  Group job_;
  Core& core_;
  Matcher matcher_;
  GuardContext context_;
  Watcher watcher_;
  os::Doorbell bell_;
  std::atomic<bool> closed_{false};

  std::mutex mutex_;
  std::map<std::uint64_t, std::uint64_t> groups_with_;  // Counts them, by their members.
};

}  // namespace

bool Guard::is_agreed(const Ticket& call) { return call->is_agreed(); }
bool Guard::spans_hosts(const Ticket& call) { return call->group->spans_hosts(); }

std::unique_ptr<Guard> Guard::start(Group job, std::function<void()> abort_backends) {
  return std::make_unique<JobGuard>(std::move(job), std::move(abort_backends));
}

}  // namespace instep::detail
