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
bool Watcher::Entry::is_over() const {
  return tracker->finished() && (call->is_agreed() || !call->receives() || call->is_refused());
}

Watcher::Watcher(const GuardContext& context, std::function<void()> abort_backends)
    : context_(context),
      abort_backends_(std::move(abort_backends)),
      thread_([this](const std::stop_token& stop) { serve(stop); }) {}

Watcher::~Watcher() = default;

void Watcher::add(const Guard::Ticket& call, std::shared_ptr<Tracker> tracker,
                  std::uint64_t stream) {
  const auto [position, is_first] = context_.matcher.track(call, tracker, stream);
  const std::scoped_lock lock(mutex_);
  if (!added_.empty() && added_.back().call == call && added_.back().tracker == tracker &&
      added_.back().stream == 0) {  // Awaited at once, as most are. The stream's entry serves.
    added_.back().stream = stream;
    added_.back().position = position;
    return;
  }
  added_.push_back({call, std::move(tracker), stream, position, is_first});
  if (added_.size() % calls_between_prunings != 0) return;
  added_.erase(added_.begin(), std::ranges::find_if_not(added_, &Entry::is_over));
}

bool Watcher::stop() {
  thread_.request_stop();
  bell_.ring();
  thread_.join();
  if (release_) release_->await();
  return !release_ && std::exchange(queues_, {}).empty();
}

void Watcher::serve(const std::stop_token& stop) {
  ProcessState::mark_own_thread();
  for (Instant next_look; !context_.has_failed() && !stop.stop_requested();) {
    const bool is_busy = context_.matcher.has_unsent();
    context_.matcher.exchange();
    if (Instant::clock::now() >= next_look) {
      next_look = Instant::clock::now() + tuning::tick;
      look();
    }
    if (is_busy) {
      std::this_thread::sleep_for(between_packets);  // With the bell unarmed, calls ring for free.
    } else if (const std::uint32_t ticket = bell_.arm();
               !context_.matcher.has_unsent() && !context_.has_failed() && !stop.stop_requested()) {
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
    if (queues_.empty() || context_.matcher.has_dispute()) return;
    if (const auto gone = context_.job.departures(context_.job.everyone()); !gone.empty()) {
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
  lock.unlock();
  for (Entry& entry : added) {
    Queue& queue = queues_[entry.stream != 0 ? entry.stream : entry.call->notice.series];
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
        return std::ranges::count(context_.matcher.unheard(call), peer.rank) > 0 ||
               is_cut_off(peer);
      });
      if (!failure || (call.is_from_any() && failure->ranks.size() < call.peers().size())) continue;
      if (!entry.is_over()) conclude(context_.job, *failure).raise();
    }
  }
}

void Watcher::review(Queue& queue) {
  // Calls that were launched as one finish as one, and it is the unanswered one that tells why not.
  const auto batch_end = std::ranges::find_if(queue.entries, [&](const Entry& entry) {
    return entry.tracker != queue.entries.front().tracker;
  });
  const auto unagreed = std::find_if(queue.entries.begin(), batch_end,
                                     [](const Entry& entry) { return !entry.call->is_agreed(); });
  const Entry& head = unagreed != batch_end ? *unagreed : queue.entries.front();
  if (!queue.wait || !queue.wait->is_for(head))
    queue.wait = std::make_unique<HeadWait>(*this, head);
  queue.wait->review(Instant::clock::now() - queue.moved);
}

void Watcher::end_job() {
  const Failure cause = context_.job.cause();
  warn(cause.message);  // First, since a backend's abort may hang.
  context_.job.process_state().end_all_groups(cause);
  std::vector<std::shared_ptr<Tracker>> trackers;
  for (const auto& [key, queue] : queues_) {
    for (const Entry& entry : queue.entries) trackers.push_back(entry.tracker);
  }
  release_.emplace(cause, std::move(trackers), std::move(abort_backends_),
                   context_.settings.abort_grace);
}

}  // namespace instep::detail
