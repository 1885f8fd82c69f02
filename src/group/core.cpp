#include "group/core.hpp"

#include "call/validate.hpp"
#include "group/collective.hpp"

namespace instep::detail {

std::shared_ptr<Core> Core::create(Parts parts) {
  return {new Core(std::move(parts)), [](Core* core) {
            // A forked child has neither the threads nor the arena, and must not speak for the
            // rank.
            if (core->is_inherited()) return;
            if (ProcessState::on_own_thread()) {
              // A callback held the last handle, and its thread cannot join itself.
              std::thread([core] { delete core; }).detach();
              return;
            }
            const std::string error = std::uncaught_exceptions() > 0 ? "an uncaught C++ exception"
                                                                     : runtime().current_error();
            runtime().unlocked([&] {
              core->close(error);
              delete core;
            });
          }};
}

Core::Core(Parts parts)
    : parts_(std::move(parts)),
      context_{.group_state = *parts_.group_state,
               .engine = *parts_.engine,
               .settings = parts_.settings,
               .default_timeout = parts_.timeout},
      queue_(context_),
      mailbox_(context_) {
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
  parts_.process_state->board().note_call(call, group_state().name());
}

int Core::run(const Call& call) {
  admit(call);
  if (is_message(call.operation)) return mailbox_.run(call);
  queue_.run(call);
  return any_source;
}

std::shared_ptr<Task> Core::start(Call call, Completion completion) {
  admit(call);
  auto task = std::make_shared<Task>(std::move(call), std::move(completion));
  if (is_message(task->call.operation)) {
    mailbox_.start(task);
  } else {
    queue_.start(task);
  }
  return task;
}

void Core::wait(Task& task, std::optional<Timeout> timeout) {
  if (task.done()) return task.rethrow();
  check_process();
  parts_.process_state->note_thread();
  // A collective's own timeout runs on the queue's thread; a message has none until it is awaited.
  if (is_message(task.call.operation)) {
    mailbox_.wait(task, timeout.value_or(context_.timeout_of(task.call)));
  } else {
    queue_.wait(task, timeout.value_or(no_timeout));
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
  return mailbox_.probe(call, sources, blocking);
}

std::int64_t Core::add(int owner, int counter, std::int64_t amount, const CallOptions& options) {
  const Call call{.root = owner, .options = options};
  admit(call);
  return add_to_counter(context_, call, owner, counter, amount);
}

void Core::fail(Failure failure) {
  check_process();
  failure.call = queue_.current() + 1;
  conclude(group_state(), failure).raise();
}

void Core::abort(const std::string& how) const {
  if (!is_inherited()) abandon(group_state(), how);
}

void Core::close(const std::string& error) {
  if (is_inherited()) return;
  const bool in_callback = ProcessState::on_own_thread();  // Which cannot wait for itself.
  if (const auto task = queue_.unfinished(); task && error.empty() && !in_callback) {
    try {
      queue_.wait(*task, no_timeout);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): its Work holds the error.
    }
  }
  // Calls that are still waiting see this rank among the departed, and end.
  group_state().leave(error.empty() ? "left the group: it closed the group, or its program ended"
                                    : "ended with " + error);
  if (in_callback) return;
  mailbox_.stop();
  queue_.stop();
}

}  // namespace instep::detail
