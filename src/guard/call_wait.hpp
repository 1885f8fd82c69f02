// A wait for a guarded call, by the user's thread or by the watcher.
#pragma once

#include "guard/matcher.hpp"
#include "monitor/wait.hpp"

namespace instep::detail {

/// The parts of a guard that its callers and its watcher both use.
struct GuardContext {
  GroupState& job;
  const Settings& settings;
  Matcher& matcher;

  [[nodiscard]] bool has_failed() const { return job.has_failed(0); }

  /// The job's failure, or a mismatch that is about to become it.
  [[nodiscard]] std::optional<Failure> failure() const {
    return has_failed() ? job.cause() : matcher.verdict();
  }
};

/// Deaths and deadlines are the watcher's to find, for all waits.
class CallWait : public Wait {
 public:
  CallWait(const GuardContext& context, Guard::Ticket call, Pace pace, Timeout timeout,
           bool reports_delay)
      : Wait({.members = *call->group,
              .settings = context.settings,
              .timeout = timeout,
              .pace = pace,
              .reports_delay = reports_delay}),
        context_(context),
        call_(std::move(call)) {}
  virtual ~CallWait() = default;

  std::optional<Failure> obstacle() override {
    context_.matcher.exchange();
    return context_.failure();
  }
  Awaited awaited() override {
    if (call_->is_from_any()) return {.ranks = call_->group->others(), .any = true};
    return {.ranks = context_.matcher.unheard(*call_), .stage = call_->notice.position};
  }
  std::string call() override { return call_->notice.text(); }
  Site site() override { return call_->call.site; }
  CallNumber number() override { return call_->is_message() ? 0 : 1; }
  bool interrupted() override { return is_long() && Wait::interrupted(); }

 protected:
  /// Ctrl-C in a wait ends the job's groups, and a device cannot be read after that. A wait that is
  /// about to end leaves the signal to the program, which may want to save a checkpoint.
  [[nodiscard]] bool is_long() const {
    return Instant::clock::now() - began_ > Seconds(call_->call.on_host ? 0.5 : 2);
  }

  const GuardContext& context_;
  const Guard::Ticket call_;

 private:
  Instant began_ = Instant::clock::now();
};

}  // namespace instep::detail
