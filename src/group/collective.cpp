#include "group/collective.hpp"

#include <algorithm>

#include "diagnosis/patience.hpp"
#include "group/overlap.hpp"
#include "monitor/wait.hpp"

namespace instep::detail {
namespace {

using Needed = FunctionRef<Ranks()>;

class EngineWait final : public Wait, public Waiter {
 public:
  /// `number` is 0 for a wait that is no collective.
  EngineWait(const Context& context, const Call& call, CallNumber number, const Task* task)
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

  void sleep(os::Doorbell& bell, Ready ready, Needed needed) override {
    needed_ = needed;
    until(bell, ready, Pace::sleep);
  }

  std::optional<Failure> obstacle() override {
    if (number_ != 0) group_state_.note_waiting(number_);
    if (number_ != 0 && os::on_main_thread()) group_state_.note_threads();
    // Read first: a rank that saw the group fail may have gone since, and is not the cause.
    const std::vector<Departure> gone = group_state_.departures(needed_.value()());
    std::optional<Failure> failure;
    if (group_state_.has_failed(number_)) {
      failure = group_state_.cause();
    } else if (number_ != 0 && (group_state_.has_mismatch(number_) || is_crossed())) {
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
  CallNumber number() override { return number_; }
  WaitMode mode() override {
    return task_ != nullptr && task_->seems_awaited() ? WaitMode::presumed : Wait::mode();
  }
  void set_suspended(bool suspended) override {
    // Relaxed: peers read it only to name who is late.
    if (number_ != 0)
      group_state_.own_slot().suspended.store(suspended ? number_ : 0, std::memory_order_relaxed);
  }
  bool interrupted() override {
    return task_ != nullptr ? task_->interrupted() : Wait::interrupted();
  }

 private:
  [[nodiscard]] bool is_crossed() {
    const std::optional<CallNumber> other =
        group_state_.crossed_by(number_, [&] { return site().in_backward; });
    if (!other ||
        !(task_ != nullptr ? task_->seems_awaited_on_main_thread() : os::on_main_thread()))
      return false;
    group_state_.note_mismatch(number_, *other);
    return true;
  }

  GroupState& group_state_;
  const Call& call_;
  CallNumber number_;
  const Task* task_;
  std::optional<Needed> needed_;
};

Failure diagnose_mismatch(GroupState& group_state, const Call& call, CallNumber number, Site site) {
  group_state.report_mismatch(
      {.call = number, .description = description_of(call, group_state.me(), std::move(site))});
  std::vector<std::optional<CallDescription>> descriptions;
  const auto has_all = [&] {
    descriptions = group_state.descriptions();
    return std::ranges::all_of(descriptions, &std::optional<CallDescription>::has_value) ||
           group_state.has_failed(number);
  };
  patience::await(patience::for_descriptions, has_all,
                  std::chrono::milliseconds(1 + (group_state.me().size / 8)));
  Ranks job_ranks;
  for (const int rank : group_state.everyone())
    job_ranks.push_back(group_state.identity(rank).job_rank);
  const Progress made = group_state.progress(group_state.me().rank);
  const bool is_own = call.sequence == Sequence::own;
  const std::uint64_t overall = place_of(number) + place_of(is_own ? made.backend : made.own);
  Failure failure = explain_mismatch(group_state.name(), overall, descriptions, job_ranks);
  failure.call = number;
  return failure;
}

}  // namespace

void run_collective(const Context& context, const Call& call, CallNumber number, const Task* task) {
  GroupState& group_state = context.group_state;
  if (group_state.has_failed(number)) {
    Failure cause = group_state.cause();
    cause.call = number;
    conclude(group_state, cause).raise();
  }
  group_state.note_arrival(number);
  EngineWait wait(context, call, number, task);
  try {
    if (call.prepare) call.prepare();
    run_despite_overlap(context.engine, call, group_state.me(), wait);
    group_state.note_ended(number);
  } catch (const Disagreement&) {
    conclude(group_state, diagnose_mismatch(group_state, call, number, wait.site())).raise();
  } catch (const std::exception& error) {
    // Whatever stops a rank halfway, such as a lack of memory, must not leave the others waiting.
    if (!group_state.has_failed(number)) {
      abandon(group_state, "failed in " + wait.call() + ": " + error.what());
    }
    throw;
  }
}

void await_with_group(const Context& context, const Call& call, os::Doorbell& bell, Ready ready) {
  EngineWait(context, call, 0, nullptr).wait(bell, ready, [&] {
    return context.group_state.everyone();
  });
}

std::int64_t add_to_counter(const Context& context, const Call& call, int owner, int counter,
                            std::int64_t amount) {
  EngineWait wait(context, call, 0, nullptr);
  return context.engine.add(owner, counter, amount, wait);
}

}  // namespace instep::detail
