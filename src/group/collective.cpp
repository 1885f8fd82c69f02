#include "group/collective.hpp"

#include <algorithm>
#include <thread>

#include "monitor/wait.hpp"

namespace instep::detail {
namespace {

using Needed = FunctionRef<Ranks()>;

/// How long a mismatch waits for late ranks to add their calls to its message.
constexpr std::chrono::milliseconds patience_for_descriptions{1000};

class EngineWait final : public Wait, public Waiter {
 public:
  /// `number` is 0 for a wait that is no collective.
  EngineWait(const Context& context, const Call& call, std::uint64_t number, const Task* task)
      : Wait({.members = context.group_state,
              .settings = context.settings,
              .timeout = context.timeout_of(call)}),
        group_state_(context.group_state),
        call_(call),
        number_(number),
        task_(task) {}

  void wait(os::Doorbell& bell, Ready ready, Needed needed) override {
    needed_ = needed;
    until(bell, ready);
  }

  std::optional<Failure> obstacle() override {
    // Read first: a rank that saw the group fail may have gone since, and is not the cause.
    const std::vector<Departure> gone = group_state_.departures(needed_.value()());
    std::optional<Failure> failure;
    if (group_state_.has_failed(number_)) {
      failure = group_state_.cause();
    } else if (number_ != 0 && group_state_.has_mismatch(number_)) {
      throw Disagreement();
    } else if (!gone.empty()) {
      failure = explain_loss(waiting(), gone);
    }
    if (failure) failure->call = number_;
    return failure;
  }

  Awaited awaited() override {
    return {.ranks = number_ == 0 ? Ranks() : group_state_.late_for(number_), .stage = number_};
  }
  std::string call() override { return describe(call_); }
  Site site() override {
    if (task_ != nullptr) return task_->site();
    return ProcessState::on_own_thread() ? Site{} : site_of(call_);
  }
  std::uint64_t number() override { return number_; }
  WaitMode mode() override {
    return task_ != nullptr && task_->seems_awaited() ? WaitMode::presumed : Wait::mode();
  }
  bool interrupted() override {
    return task_ != nullptr ? task_->interrupted() : Wait::interrupted();
  }

 private:
  GroupState& group_state_;
  const Call& call_;
  std::uint64_t number_;
  const Task* task_;
  std::optional<Needed> needed_;
};

Failure diagnose_mismatch(GroupState& group_state, const Call& call, std::uint64_t number,
                          Site site) {
  group_state.report_mismatch(
      {.call = number, .description = description_of(call, group_state.me(), std::move(site))});
  const auto deadline = std::chrono::steady_clock::now() + patience_for_descriptions;
  auto descriptions = group_state.descriptions(number);
  while (!std::ranges::all_of(descriptions, &std::optional<CallDescription>::has_value) &&
         !group_state.has_failed(number) && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    descriptions = group_state.descriptions(number);
  }
  Ranks job_ranks;
  for (const int rank : group_state.everyone())
    job_ranks.push_back(group_state.identity(rank).job_rank);
  return explain_mismatch(group_state.name(), number, descriptions, job_ranks);
}

}  // namespace

void run_collective(const Context& context, const Call& call, std::uint64_t number,
                    const Task* task) {
  GroupState& group_state = context.group_state;
  if (group_state.has_failed(number)) {
    Failure cause = group_state.cause();
    cause.call = number;
    conclude(group_state, cause).raise();
  }
  EngineWait wait(context, call, number, task);
  try {
    context.engine.run(call, wait);
  } catch (const Disagreement&) {
    conclude(group_state, diagnose_mismatch(group_state, call, number, wait.site())).raise();
  } catch (const std::exception& error) {
    // Whatever stops a rank halfway, such as a lack of memory, must not leave the others waiting.
    if (!group_state.has_failed(number))
      abandon(group_state, "failed in " + wait.call() + ": " + error.what());
    throw;
  }
}

std::int64_t add_to_counter(const Context& context, const Call& call, int owner, int counter,
                            std::int64_t amount) {
  EngineWait wait(context, call, 0, nullptr);
  return context.engine.add(owner, counter, amount, wait);
}

}  // namespace instep::detail
