#include "monitor/stall.hpp"

#include <algorithm>

#include "call/tuning.hpp"
#include "diagnosis/words.hpp"
#include "monitor/process_state.hpp"

namespace instep::detail {
namespace {

constexpr Seconds between_signal_checks{0.015};
constexpr Seconds between_posts{0.25};
constexpr Seconds deadlock_confirmation{1};

thread_local Stall* innermost = nullptr;

}  // namespace

Stall::Stall(Wait& wait) : wait_(wait), members_(wait.terms().members), outer_(innermost) {
  // No handler runs on instep's own threads, and the guard's keeps several waits side by side.
  if (!ProcessState::on_own_thread()) innermost = this;
  if (outer_ == nullptr) return;
  // The outer wait cannot end before this one, so only this one counts in a cycle.
  outer_->wait_.set_suspended(true);
  outer_->withdraw();
}

Stall::~Stall() {
  innermost = outer_;
  if (outer_ != nullptr) outer_->wait_.set_suspended(false);
  withdraw();
}

void Stall::withdraw() const {
  if (waiting_) members_.process_state().erase_wait(report_.serial);
}

void Stall::review(Seconds waited) {
  if (waited >= next_signal_check_) {
    next_signal_check_ = waited + between_signal_checks;
    if (wait_.interrupted()) {
      abandon(members_, "was interrupted in " + wait_.call());
      throw Interrupted();
    }
  }
  if (const Seconds limit = wait_.terms().timeout; waited >= limit) {
    fail(explain_timeout(wait_.waiting(), limit.count(), late_ranks()));
  }
  if (waited < next_post_) return;
  next_post_ = waited + between_posts;
  post(waited);
  if (waited >= next_look_) {
    next_look_ = waited + tuning::between_inquiries(static_cast<std::size_t>(members_.me().size));
    look_for_deadlock(waited);
  }
  if (waited >= next_delay_report_) {
    next_delay_report_ *= 2;
    report_delay(waited);
  }
}

void Stall::post(Seconds waited) {
  if (!waiting_) {
    waiting_ = wait_.waiting();
    report_.serial = members_.process_state().next_serial();
    report_.group = members_.id();
    report_.group_name = waiting_->group;
    report_.site = waiting_->site;
  }
  report_.call = wait_.call();
  const Awaited awaited = wait_.awaited();
  report_.awaited.clear();
  for (const int rank : awaited.ranks) report_.awaited.push_back(members_.identity(rank));
  report_.any = awaited.any;
  report_.stage = awaited.stage;
  report_.head = awaited.head;
  report_.mode = wait_.mode();
  report_.seconds = waited.count();
  ++report_.beat;
  members_.process_state().post_wait(report_,
                                     ProcessState::on_own_thread() ? -1 : runtime().threads());
}

void Stall::look_for_deadlock(Seconds waited) {
  // Reading the reports also keeps the facts about other hosts fresh, so background waits do it.
  ProcessState& process_state = members_.process_state();
  const Reports reports = process_state.reports(members_);
  std::optional<Deadlock> found;
  if (report_.head.stream != 0) {
    found = find_crossing(reports, process_state.process(), report_.head.stream);
    if (found && found->certain) {
      // Further looks only give the other ranks that it holds up the time to report.
      if (++times_crossed_ > 2) fail(found->explain());
      return;
    }
  }
  if (!found && report_.mode != WaitMode::background) {
    found = find_deadlock(reports, process_state.process());
  }
  if (!found) {
    suspected_.reset();
    return;
  }
  if (!suspected_ || !found->has_waits_of(*suspected_)) {
    suspected_ = found;
    suspected_since_ = waited;
    warned_ = false;
  }
  const Seconds lasted = waited - suspected_since_;
  if (lasted < deadlock_confirmation || !found->confirms(*suspected_)) return;
  const Seconds grace = wait_.terms().settings.deadlock_grace;
  if ((found->certain && suspected_->certain) || lasted >= grace) fail(found->explain());
  if (found->certain) {  // The last free thread has just stopped; confirm that as well.
    suspected_.reset();
  } else if (!std::exchange(warned_, true) && found->cycle.front() == waiting_.value().job_rank) {
    warn(found->explain().message +
         (found->of_streams ? "\nThe backend could still buffer what is sent"
                            : "\nAnother thread could still make the missing call") +
         ", so this becomes a DeadlockError only after " + duration_text(grace.count()) +
         " (INSTEP_DEADLOCK_GRACE).");
  }
}

void Stall::report_delay(Seconds waited) {
  if (!wait_.terms().reports_delay) return;
  const std::vector<PeerState> late = late_ranks();
  // Of the ranks in one collective, the lowest speaks.
  for (int rank = 0; wait_.number() != 0 && rank < members_.me().rank; ++rank) {
    if (std::ranges::count(late, rank, &PeerState::rank) == 0) return;
  }
  warn(explain_delay(wait_.waiting(), waited.count(), late));
}

std::vector<PeerState> Stall::late_ranks() {
  Ranks others;
  for (int rank = 0; rank < members_.me().size; ++rank) {
    if (rank != members_.me().rank) others.push_back(rank);
  }
  std::vector<PeerState> states = members_.states(others);  // First, to refresh who has arrived.
  const Ranks awaited = wait_.awaited().ranks;
  // With nobody late, the transfer itself stands still: blame those who cannot run.
  std::erase_if(states, [&](const PeerState& state) {
    return awaited.empty() ? !state.stopped && !state.silent
                           : std::ranges::count(awaited, state.rank) == 0;
  });
  return states;
}

void Stall::fail(Failure failure) {
  failure.call = wait_.number();
  conclude(members_, failure).raise();
}

}  // namespace instep::detail
