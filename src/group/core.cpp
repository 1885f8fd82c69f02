#include "group/core.hpp"

#include "call/validate.hpp"
#include "diagnosis/words.hpp"
#include "group/collective.hpp"

namespace instep::detail {
namespace {

Context context_of(const Core::Parts& parts, Sequence sequence) {
  return {.group_state = *parts.group_state,
          .engine = *parts.engines[index_of(sequence)],
          .settings = parts.settings,
          .default_timeout = parts.timeout};
}

}  // namespace

/// Marks a thread as inside a call that can wait. Python runs signal handlers there, and they may
/// use or close any group.
class Core::Entered {
 public:
  /// `collective` is the group whose collective this thread may be running.
  explicit Entered(const Core* collective = nullptr)
      : collective_(collective), outer_(std::exchange(innermost, this)) {}
  Entered(const Entered&) = delete;
  Entered& operator=(const Entered&) = delete;
  ~Entered() { innermost = outer_; }

  static bool anywhere() { return innermost != nullptr; }
  static bool collective_of(const Core& core) {
    const Entered* each = innermost;
    while (each != nullptr && each->collective_ != &core) each = each->outer_;
    return each != nullptr;
  }

 private:
  static inline thread_local const Entered* innermost = nullptr;

  const Core* collective_;
  const Entered* outer_;
};

std::shared_ptr<Core> Core::create(Parts parts) {
  std::shared_ptr<Core> made(new Core(std::move(parts)), [](Core* core) {
    // A forked child has neither the threads nor the arena, and must not speak for the rank.
    if (core->is_inherited()) return;
    if (ProcessState::on_own_thread()) {
      // A callback held the last handle, and its thread cannot join itself.
      std::thread([core] { delete core; }).detach();
      return;
    }
    const std::string error =
        std::uncaught_exceptions() > 0 ? "an uncaught C++ exception" : runtime().current_error();
    runtime().unlocked([&] {
      core->close(error);
      delete core;
    });
  });
  made->handle_ = register_group(made);
  return made;
}

Core::Core(Parts parts)
    : parts_(std::move(parts)),
      contexts_{context_of(parts_, Sequence::own), context_of(parts_, Sequence::backend)},
      queues_{CallQueue(contexts_[0], Sequence::own), CallQueue(contexts_[1], Sequence::backend)},
      mailbox_(contexts_[0]) {
  parts_.process_state->enroll(group_state());
}

Core::~Core() {
  close("");
  parts_.process_state->withdraw(group_state());
}

void Core::check_process() const {
  if (is_inherited()) {
    throw Error(
        "this process was forked from a rank, as a DataLoader worker is, and cannot use "
        "that rank's groups");
  }
}

void Core::admit(const Call& call) {
  check_process();
  validate(call, me());
  parts_.process_state->note_thread();
  parts_.process_state->board().note_call(Summary(call), group_state().name());
}

/// The interrupted call lies below the handler on this thread's stack, so it cannot end first.
void Core::refuse_reentry(const Call& call) const {
  if (!Entered::collective_of(*this)) return;
  throw Error("a signal handler called " + describe(call) + " of " +
              quoted_group(group_state().name()) +
              " while this thread waits in another of that group's collectives. Let the handler "
              "set a flag, and make the call from the program's loop.");
}

int Core::run(const Call& call) {
  admit(call);
  if (is_message(call.operation)) {
    const Entered entered;
    return mailbox_.run(call);
  }
  refuse_reentry(call);
  const Entered entered(this);
  queue(call.sequence).run(call);
  return any_source;
}

std::shared_ptr<Task> Core::start(Call call, Completion completion) {
  admit(call);
  auto task = std::make_shared<Task>(std::move(call), std::move(completion));
  if (is_message(task->call.operation)) {
    mailbox_.start(task);
  } else {
    refuse_reentry(task->call);
    queue(task->call.sequence).start(task);
  }
  return task;
}

void Core::wait(Task& task, std::optional<Timeout> timeout) {
  if (task.done()) return task.rethrow();
  check_process();
  parts_.process_state->note_thread();
  const Entered entered;
  // A collective's own timeout runs on the queue's thread; a message has none until it is awaited.
  if (is_message(task.call.operation)) {
    mailbox_.wait(task, timeout.value_or(contexts_[0].timeout_of(task.call)));
  } else {
    queue(task.call.sequence).wait(task, timeout.value_or(no_timeout));
  }
}

std::optional<Envelope> Core::probe(const Ranks& sources, std::int64_t tag, bool blocking,
                                    const CallOptions& options) {
  Call call{.operation = Operation::receive, .tag = tag, .options = options};
  if (sources.empty()) throw std::invalid_argument("recv: sources is empty");
  for (const int source : sources) {
    call.root = source;
    validate(call, me());
  }
  if (sources.size() > 1) call.root = any_source;
  admit(call);
  const Entered entered;
  return mailbox_.probe(call, sources, blocking);
}

std::int64_t Core::add(int owner, int counter, std::int64_t amount, const CallOptions& options) {
  const Call call{.root = owner, .options = options};
  admit(call);
  return add_to_counter(contexts_[0], call, owner, counter, amount);
}

void Core::await(os::Doorbell& bell, Ready ready, const CallOptions& options) {
  await_with_group(contexts_[0], {.options = options}, bell, ready);
}

void Core::fail(Failure failure) {
  check_process();
  failure.call = number_of(index_of(Sequence::own), place_of(queue(Sequence::own).current()) + 1);
  conclude(group_state(), failure).raise();
}

void Core::abort(const std::string& how) const {
  if (!is_inherited()) abandon(group_state(), how);
}

void Core::close(const std::string& error) {
  if (is_inherited()) return;
  // A callback or a signal handler cannot wait for the call that it runs in.
  const bool can_wait = !ProcessState::on_own_thread() && !Entered::anywhere();
  for (CallQueue& each : queues_) {
    const auto task = each.unfinished();
    if (!task || !error.empty() || !can_wait) continue;
    try {
      const Entered entered;
      each.wait(*task, no_timeout);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): its Work holds the error.
    }
  }
  // Calls that are still waiting see this rank among the departed, and end.
  group_state().leave(error.empty() ? "left the group: it closed the group, or its program ended"
                                    : "ended with " + error);
  if (!can_wait) return;
  mailbox_.stop();
  for (CallQueue& each : queues_) each.stop();
  group_state().flush();
}

}  // namespace instep::detail
