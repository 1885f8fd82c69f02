#include "group/mailbox.hpp"

#include <algorithm>

#include "diagnosis/words.hpp"
#include "monitor/wait.hpp"

namespace instep::detail {

/// Marks the time in which a user's thread drives the messages.
class Mailbox::Driving {
 public:
  explicit Driving(Mailbox& mailbox) : mailbox_(mailbox) {
    const std::scoped_lock lock(mailbox_.mutex_);
    ++mailbox_.drivers_;
  }
  Driving(const Driving&) = delete;
  Driving& operator=(const Driving&) = delete;
  ~Driving() {
    const std::scoped_lock lock(mailbox_.mutex_);
    --mailbox_.drivers_;
    if (!mailbox_.exchange_.idle()) mailbox_.changed_.notify_one();
  }

 private:
  Mailbox& mailbox_;
};

/// A wait for one of `sources`. Without a task it is a probe.
class Mailbox::MessageWait final : public Wait {
 public:
  MessageWait(Mailbox& mailbox, const Call& call, const Task* task, Timeout timeout,
              FunctionRef<Ranks()> sources)
      : Wait({.members = mailbox.context_.group_state,
              .settings = mailbox.context_.settings,
              .timeout = timeout}),
        mailbox_(mailbox),
        call_(call),
        task_(task),
        sources_(sources) {}

  /// The sweep gives each hopeless message its error, which need not end the group.
  std::optional<Failure> obstacle() override {
    gone_ = mailbox_.sweep();
    return std::nullopt;
  }

  Awaited awaited() override {
    Awaited awaited{.ranks = sources_(), .any = true};
    std::erase_if(awaited.ranks,
                  [&](int rank) { return std::ranges::count(gone_, rank, &Departure::rank) > 0; });
    const std::scoped_lock lock(mailbox_.mutex_);
    if (task_ != nullptr && mailbox_.exchange_.is_matched(*task_)) awaited.ranks.clear();
    awaited.stage = mailbox_.exchange_.pieces_moved();
    return awaited;
  }

  /// The sender that a receive from any source waits for in vain may be one that is gone.
  std::string call() override {
    Ranks gone;
    gone.reserve(gone_.size());
    for (const Departure& each : gone_) gone.push_back(each.rank);
    const bool matters = task_ != nullptr && call_.root == any_source && !gone.empty();
    return describe(call_) + (matters ? " (gone: " + rank_list(gone) + ")" : "");
  }
  Site site() override { return task_ != nullptr ? task_->site() : site_of(call_); }

  /// Those of the sources that were gone at the latest sweep.
  std::vector<Departure> lost() {
    if (gone_.empty()) return {};
    const Ranks sources = sources_();
    std::vector<Departure> lost = gone_;
    std::erase_if(lost,
                  [&](const auto& each) { return std::ranges::count(sources, each.rank) == 0; });
    return lost;
  }

 private:
  Mailbox& mailbox_;
  const Call& call_;
  const Task* task_;
  FunctionRef<Ranks()> sources_;
  std::vector<Departure> gone_;
};

template <class Change>
void Mailbox::update(Change change) {
  std::unique_lock lock(mutex_);
  change();
  std::vector<Exchange::Request> ended = exchange_.take_ended();
  lock.unlock();
  if (ended.empty()) return;
  for (auto& request : ended) {
    request.task->complete(std::move(request.error), context_.group_state.process_state());
    request.task->set_done();
  }
  context_.group_state.own_slot().bell.ring();  // Another thread may be waiting for one of them.
}

bool Mailbox::has_ended() const {
  // Relaxed: only this process writes its slot's flag.
  return context_.group_state.messages_have_failed() ||
         context_.group_state.own_slot().left.load(std::memory_order_relaxed);
}

void Mailbox::post(const std::shared_ptr<Task>& task) {
  if (has_ended()) context_.group_state.cause().raise();
  update([&] {
    if (stopping_) context_.group_state.cause().raise();
    exchange_.post(task);
  });
}

bool Mailbox::try_at_once(const Call& call) {
  if (has_ended() || call.root == any_source) return false;
  const bool sends = call.operation == Operation::send;
  if (own_buffer(call).bytes() > tuning::eager_message) return false;
  const Site site = sends ? runtime_site_here() : Site{};  // Not under the lock: it takes the GIL.
  const std::scoped_lock lock(mutex_);
  if (stopping_) return false;
  return sends ? exchange_.try_send_at_once(call, site) : exchange_.try_receive_at_once(call);
}

int Mailbox::run(const Call& call) {
  if (try_at_once(call)) return call.root;
  const auto task = std::make_shared<Task>(call, nullptr);
  post(task);
  wait(*task, context_.timeout_of(call));
  return task->source;
}

void Mailbox::start(const std::shared_ptr<Task>& task) {
  post(task);
  if (task->done()) return;
  const std::scoped_lock lock(mutex_);
  if (!thread_.joinable() && !stopping_) thread_ = std::thread([this] { serve(); });
  changed_.notify_one();
}

void Mailbox::wait(Task& task, Timeout timeout) {
  try {
    if (!task.done()) drive(task, timeout);
  } catch (...) {
    // The group has ended. The task's buffer is in use until the task has too.
    for (sweep(); !task.done(); sweep()) std::this_thread::yield();
    throw;
  }
  task.rethrow();
}

void Mailbox::drive(Task& task, Timeout timeout) {
  const Driving driving(*this);
  const auto sources = [&] {
    if (task.call.root != any_source) return Ranks{task.call.root};
    Ranks others = context_.group_state.everyone();
    if (others.size() > 1) std::erase(others, context_.group_state.me().rank);
    return others;
  };
  MessageWait wait(*this, task.call, &task, timeout, sources);
  // Each piece of its own message starts a fresh wait, so that a long request is no stall.
  const auto has_moved = [&] {
    bool moved = false;
    update([&] {
      const std::uint64_t before = exchange_.pieces_moved();
      exchange_.progress();
      moved = exchange_.pieces_moved() != before && exchange_.is_matched(task);
    });
    return moved || task.done();
  };
  while (!task.done()) wait.until(context_.group_state.own_slot().bell, has_moved);
}

std::optional<Envelope> Mailbox::probe(const Call& receive, const Ranks& sources, bool blocking) {
  const auto listed = [&] { return sources; };
  MessageWait wait(*this, receive, nullptr, context_.timeout_of(receive), listed);
  std::optional<Envelope> found;
  const auto settled = [&] {
    update([&] {
      exchange_.progress();
      found = exchange_.find(sources, receive.tag);
    });
    return found || has_ended() || !wait.lost().empty();
  };
  if (!settled()) {
    if (blocking) {
      const Driving driving(*this);
      wait.until(context_.group_state.own_slot().bell, settled);
    } else {
      wait.obstacle();
      settled();
    }
  }
  if (has_ended()) {
    sweep();
    context_.group_state.cause().raise();
  }
  if (!found && !wait.lost().empty()) explain_loss(wait.waiting(), wait.lost()).raise();
  return found;
}

std::vector<Departure> Mailbox::sweep() {
  GroupState& group_state = context_.group_state;
  std::vector<Departure> gone = group_state.departures(group_state.everyone());
  if (has_ended()) {
    const Failure cause = group_state.messages_have_failed()
                              ? conclude(group_state, group_state.cause())
                              : group_state.cause();
    update([&] { exchange_.fail_all(cause.error()); });
  } else if (!gone.empty()) {
    update([&] { exchange_.give_up_on(gone); });
  }
  return gone;
}

/// Nobody is kept waiting by this thread, so it needs none of the wait loop's checks but the sweep.
void Mailbox::serve() {
  ProcessState::mark_own_thread();
  os::Doorbell& bell = context_.group_state.own_slot().bell;
  auto next_sweep = std::chrono::steady_clock::now();
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return stopping_ || (drivers_ == 0 && !exchange_.idle()); });
    if (stopping_) return;
    lock.unlock();
    const std::uint32_t ticket = bell.arm();
    if (const auto now = std::chrono::steady_clock::now(); now >= next_sweep) {
      next_sweep = now + tuning::tick;
      sweep();
    }
    bool busy = false;
    update([&] {
      const std::uint64_t before = exchange_.pieces_moved();
      exchange_.progress();
      busy = exchange_.pieces_moved() != before;
    });
    if (!busy) bell.sleep(ticket, tuning::tick);
  }
}

void Mailbox::stop() {
  std::thread thread;
  update([&] {
    stopping_ = true;
    thread = std::move(thread_);
    if (!exchange_.idle()) exchange_.fail_all(context_.group_state.cause().error());
  });
  changed_.notify_one();
  context_.group_state.own_slot().bell.ring();
  if (thread.joinable()) thread.join();
}

}  // namespace instep::detail
