#include "guard/watcher.hpp"

#include <algorithm>

#include "diagnosis/patience.hpp"
#include "monitor/process_state.hpp"
#include "monitor/stall.hpp"

namespace instep::detail {
namespace {

/// While calls are being made, their notices go to other hosts in packets this far apart.
constexpr std::chrono::milliseconds between_packets{1};
/// A thread that makes many calls in one tick drops the finished ones itself, while their memory
/// is still in its cache.
constexpr std::size_t calls_between_prunings = 32;

}  // namespace

/// The wait of a queue's first call, which the watcher reviews from tick to tick.
class Watcher::HeadWait final : public CallWait {
 public:
  HeadWait(const Watcher& watcher, const Entry& entry)
      : CallWait(watcher.context_, entry.call, Pace::poll, entry.call->call.timeout,
                 entry.is_first),
        watcher_(watcher),
        head_{entry.stream, entry.position} {}

  [[nodiscard]] bool is_for(const Entry& entry) const { return entry.call == call_; }
  void review(Seconds waited) { stall_.review(waited); }

  Awaited awaited() override {
    Awaited awaited = CallWait::awaited();
    if (head_.stream == 0) return awaited;
    awaited.head = head_;
    for (const Notice& theirs : context_.matcher.heard(*call_)) {
      awaited.head.peers.push_back(
          {call_->group->identity(theirs.rank), theirs.stream, theirs.position,
           theirs.sends > 0 || theirs.summary.operation == Operation::barrier});
    }
    return awaited;
  }
  WaitMode mode() override { return seems_awaited() ? WaitMode::presumed : WaitMode::background; }
  bool interrupted() override {
    return runtime().interrupts() != presses_ && is_long() && seems_awaited();
  }

 private:
  [[nodiscard]] bool seems_awaited() const {
    if (!call_->call.on_host) return watcher_.readers_.use_count() > 1;
    const int thread = call_->unseen_waiter.load(std::memory_order_relaxed);
    return thread != 0 && os::sleeps_without_limit(thread);
  }

  const Watcher& watcher_;
  StreamHead head_;
  unsigned presses_ = runtime().interrupts();
  Stall stall_{*this};
};

std::optional<Failure> loss_in(const PendingCall& call, const std::vector<Departure>& gone,
                               FunctionRef<bool(const Departure&)> matters) {
  const GuardedGroup& group = *call.group;
  std::vector<Departure> lost;
  for (const int rank : call.peers()) {
    const auto found = std::ranges::find(gone, group.job_rank(rank), &Departure::rank);
    if (found == gone.end()) continue;
    Departure departure{rank, found->rank, found->how};
    if (matters(departure)) lost.push_back(std::move(departure));
  }
  if (lost.empty()) return std::nullopt;
  const int me = group.me().rank;
  return explain_loss(
      {me, group.job_rank(me), group.name(), call.notice.text(), call.call.site.text}, lost);
}

/// An output that nobody has vouched for keeps its call in flight.
bool Watcher::Entry::is_vouched_for() const {
  return call->is_agreed() || !call->receives() || call->is_refused();
}

Watcher::Watcher(const GuardContext& context, std::function<void()> abort_backends)
    : context_(context),
      abort_backends_(std::move(abort_backends)),
      thread_([this](const std::stop_token& stop) { serve(stop); }) {}

Watcher::~Watcher() = default;

void Watcher::add(const Guard::Ticket& call, std::shared_ptr<Tracker> tracker,
                  std::uint64_t stream) {
  const auto [position, is_first] = context_.matcher.track(call, tracker, stream);
  std::unique_lock lock(mutex_);
  if (!added_.empty() && added_.back().call == call && added_.back().tracker == tracker &&
      added_.back().stream == 0) {  // Awaited at once, as most are. The stream's entry serves.
    added_.back().stream = stream;
    added_.back().position = position;
    return;
  }
  added_.push_back({call, std::move(tracker), stream, position, is_first});
  if (call->call.on_host && !call->is_message()) on_host_.push_back(added_.back());
  if (added_.size() % calls_between_prunings != 0) return;
  // One question to the device answers for all earlier calls on that stream.
  const Entry probe = added_[added_.size() - 2];
  lock.unlock();
  const bool has_passed = probe.stream != 0 && probe.tracker->poll();
  lock.lock();
  const auto is_over = [&](const Entry& entry) {
    const bool is_earlier = entry.stream == probe.stream && entry.position <= probe.position;
    return has_passed && is_earlier ? entry.is_vouched_for() : entry.is_over();
  };
  added_.erase(added_.begin(), std::ranges::find_if_not(added_, is_over));
}

std::pair<Guard::Ticket, std::shared_ptr<Tracker>> Watcher::unfinished_on_host() {
  const std::scoped_lock lock(mutex_);
  const auto entry =
      std::ranges::find_if(on_host_, [](const Entry& each) { return !each.tracker->finished(); });
  if (entry == on_host_.end()) return {};
  return {entry->call, entry->tracker};
}

bool Watcher::stop() {
  thread_.request_stop();
  bell_.ring();
  thread_.join();
  if (release_) release_->await();
  const bool may_ask = poller_ && !poller_->is_held_up() && !release_;
  poller_.reset();
  for (const auto& [key, queue] : queues_) {
    for (const Entry& entry : queue.entries) {
      if (!may_ask || !entry.tracker->poll()) break;
    }
  }
  const auto is_over = [](const auto& each) {
    return std::ranges::all_of(each.second.entries, &Entry::is_over);
  };
  return !release_ && std::ranges::all_of(std::exchange(queues_, {}), is_over);
}

void Watcher::serve(const std::stop_token& stop) {
  ProcessState::mark_own_thread();
  for (Instant next_look; !context_.has_failed() && !stop.stop_requested();) {
    const bool is_busy = context_.matcher.has_unsent() || context_.matcher.is_tallying();
    context_.matcher.exchange();
    if (Instant::clock::now() >= next_look) {
      next_look = Instant::clock::now() + tuning::tick;
      look();
    }
    if (is_busy) {
      std::this_thread::sleep_for(between_packets);  // With the bell unarmed, calls ring for free.
    } else if (const std::uint32_t ticket = bell_.arm();
               !context_.matcher.has_unsent() && !context_.matcher.is_tallying() &&
               !context_.has_failed() && !stop.stop_requested()) {
      bell_.sleep(ticket, tuning::tick);
    }
  }
  sweep();
  for (auto& [key, queue] : queues_) queue.wait.reset();
  if (context_.has_failed()) end_job();
}

void Watcher::look() {
  sweep();
  try {
    if (const auto verdict = context_.matcher.verdict()) conclude(context_.job, *verdict).raise();
    if ((queues_.empty() && !context_.matcher.has_unagreed()) || context_.matcher.has_dispute()) {
      return;
    }
    const std::vector<Departure> gone = context_.job.departures(context_.job.everyone());
    context_.matcher.announce_stalled(!gone.empty());
    if (!gone.empty()) {
      context_.matcher.exchange();  // What a rank has said before it went counts.
      if (!context_.matcher.has_dispute()) look_for_loss(gone);
    }
    for (auto& [key, queue] : queues_) review(queue);
  } catch (const Error&) {        // NOLINT(bugprone-empty-catch): the job's state holds the cause.
  } catch (const Interrupted&) {  // NOLINT(bugprone-empty-catch): likewise.
  }
}

void Watcher::sweep() {
  const Instant now = Instant::clock::now();
  std::unique_lock lock(mutex_);
  std::vector<Entry> added = std::exchange(added_, {});
  std::erase_if(on_host_, [](const Entry& entry) { return entry.tracker->finished(); });
  lock.unlock();
  for (Entry& entry : added) {
    const std::uint64_t key = entry.stream != 0 ? entry.stream : entry.call->notice.series;
    if (!entry.call->call.on_host) {
      if (!poller_) poller_.emplace();
      poller_->add(key, entry.tracker);
    }
    Queue& queue = queues_[key];
    if (queue.entries.empty()) queue.moved = now;
    queue.entries.push_back(std::move(entry));
  }
  for (auto& [key, queue] : queues_) {
    for (; !queue.entries.empty() && queue.entries.front().is_over(); queue.entries.pop_front()) {
      queue.moved = now;
    }
  }
  std::erase_if(queues_, [](const auto& each) { return each.second.entries.empty(); });
}

/// A rank's going matters to a call that it has not made, or that it may have left half done.
void Watcher::look_for_loss(const std::vector<Departure>& gone) {
  const Instant now = Instant::clock::now();
  for (const Departure& each : gone) gone_since_.try_emplace(each.rank, now);
  const auto is_cut_off = [&](const Departure& peer) {
    return !context_.matcher.has_said_farewell(peer.job_rank) &&
           now - gone_since_.at(peer.job_rank) > patience::after_a_death;
  };
  for (const auto& [key, queue] : queues_) {
    for (const Entry& entry : queue.entries) {
      const PendingCall& call = *entry.call;
      const auto failure = loss_in(call, gone, [&](const Departure& peer) {
        if (call.is_from_any())
          return now - gone_since_.at(peer.job_rank) > patience::after_a_death;
        // A tally may be on its way with a rank's word, unless that rank has given it again.
        const bool would_be_heard =
            !call.is_tallied() || context_.matcher.has_said_farewell(peer.job_rank);
        return is_cut_off(peer) ||
               (would_be_heard &&
                std::ranges::count(context_.matcher.unheard(call), peer.rank) > 0);
      });
      if (!failure || (call.is_from_any() && failure->ranks.size() < call.peers().size())) continue;
      if (!entry.is_over()) conclude(context_.job, *failure).raise();
    }
  }
}

void Watcher::review(Queue& queue) {
  // Calls that were launched as one finish as one, and it is the unanswered one that tells why not.
  const bool is_stale = poller_ && poller_->is_held_up();
  const auto batch_end = std::ranges::find_if(queue.entries, [&](const Entry& entry) {
    return !is_stale && entry.tracker != queue.entries.front().tracker;
  });
  const auto unagreed = std::find_if(queue.entries.begin(), batch_end,
                                     [](const Entry& entry) { return !entry.call->is_agreed(); });
  const Entry& head = unagreed != batch_end ? *unagreed : queue.entries.front();
  if (!queue.wait || !queue.wait->is_for(head))
    queue.wait = std::make_unique<HeadWait>(*this, head);
  const Seconds waited = Instant::clock::now() - queue.moved;
  if (head.stream != 0 && waited > stalls_after(*head.call)) {  // A cycle shows in their places.
    for (const Entry& entry : queue.entries) context_.matcher.announce(*entry.call);
  }
  queue.wait->review(waited);
}

void Watcher::end_job() {
  const Failure cause = context_.job.cause();
  warn(cause.message);  // First, since a backend's abort may hang.
  has_warned_.store(true, std::memory_order_relaxed);
  context_.job.process_state().end_all_groups(cause);
  std::vector<std::shared_ptr<Tracker>> trackers;
  for (const auto& [key, queue] : queues_) {
    for (const Entry& entry : queue.entries) trackers.push_back(entry.tracker);
  }
  release_.emplace(cause, std::move(trackers), std::move(abort_backends_),
                   context_.settings.abort_grace);
}

}  // namespace instep::detail
