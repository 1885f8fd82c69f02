#include "group/collective.hpp"

#include <algorithm>
#include <thread>

#include "host/wait.hpp"

namespace instep::detail {
namespace {

using Needed = FunctionRef<Ranks()>;

/// How long a mismatch waits for late ranks to add their calls to its message.
constexpr std::chrono::milliseconds patience_for_accounts{1000};

class EngineWait final : public Wait, public Waiter {
 public:
  /// `number` is 0 for a wait that is no collective.
  EngineWait(const Context& context, const Call& call, std::uint64_t number, const Task* task)
      : Wait({.members = context.roster,
              .settings = context.settings,
              .timeout = context.timeout_of(call)}),
        roster_(context.roster),
        call_(call),
        number_(number),
        task_(task) {}

  void wait(os::Doorbell& bell, Ready ready, Needed needed) override {
    needed_ = needed;
    until(bell, ready);
  }

  std::optional<Failure> obstacle() override {
    // Read first: a rank that saw the group fail may have gone since, and is not the cause.
    const std::vector<Departure> gone = roster_.departures(needed_.value()());
    std::optional<Failure> failure;
    if (roster_.has_failed(number_)) {
      failure = roster_.cause();
    } else if (number_ != 0 && roster_.is_disputed(number_)) {
      throw Disagreement();
    } else if (!gone.empty()) {
      failure = explain_loss(waiting(), gone);
    }
    if (failure) failure->call = number_;
    return failure;
  }

  Awaited awaited() override {
    return {.ranks = number_ == 0 ? Ranks() : roster_.late_for(number_), .stage = number_};
  }
  std::string call() override { return describe(call_); }
  Site site() override {
    if (task_ != nullptr) return task_->site();
    return Participant::on_own_thread() ? Site{} : site_of(call_);
  }
  std::uint64_t number() override { return number_; }
  Stance stance() override {
    return task_ != nullptr && task_->seems_awaited() ? Stance::presumed : Wait::stance();
  }
  bool interrupted() override {
    return task_ != nullptr ? task_->interrupted() : Wait::interrupted();
  }

 private:
  Roster& roster_;
  const Call& call_;
  std::uint64_t number_;
  const Task* task_;
  std::optional<Needed> needed_;
};

Failure settle_dispute(Roster& roster, const Call& call, std::uint64_t number, Site site) {
  roster.testify({.call = number, .account = account_of(call, roster.me(), std::move(site))});
  const auto deadline = std::chrono::steady_clock::now() + patience_for_accounts;
  auto accounts = roster.accounts(number);
  while (!std::ranges::all_of(accounts, &std::optional<Account>::has_value) &&
         !roster.has_failed(number) && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    accounts = roster.accounts(number);
  }
  Ranks job_ranks;
  for (const int rank : roster.everyone()) job_ranks.push_back(roster.identity(rank).job_rank);
  return explain_mismatch(roster.name(), number, accounts, job_ranks);
}

}  // namespace

void run_collective(const Context& context, const Call& call, std::uint64_t number,
                    const Task* task) {
  Roster& roster = context.roster;
  if (roster.has_failed(number)) {
    Failure cause = roster.cause();
    cause.call = number;
    conclude(roster, cause).raise();
  }
  EngineWait wait(context, call, number, task);
  try {
    context.engine.run(call, wait);
  } catch (const Disagreement&) {
    conclude(roster, settle_dispute(roster, call, number, wait.site())).raise();
  } catch (const std::exception& error) {
    // Whatever stops a rank halfway, such as a lack of memory, must not leave the others waiting.
    if (!roster.has_failed(number))
      abandon(roster, "failed in " + wait.call() + ": " + error.what());
    throw;
  }
}

std::int64_t add_to_counter(const Context& context, const Call& call, int owner, int counter,
                            std::int64_t amount) {
  EngineWait wait(context, call, 0, nullptr);
  return context.engine.add(owner, counter, amount, wait);
}

}  // namespace instep::detail
