#include "bootstrap/forming_group.hpp"

namespace instep::detail {

FormingGroup::FormingGroup(const JoinRequest& request)
    : Members(*request.process_state, request.options.name, request.position),
      Wait({.members = *this,
            .settings = request.settings,
            .timeout = request.patience.value_or(request.options.timeout),
            .pace = Pace::poll}),
      request_(request),
      parent_(request.parent ? &Access::core(*request.parent).group_state() : nullptr) {}

void FormingGroup::follow(int rank, int pid) {
  followed_.try_emplace(rank, pid, os::open_pidfd(pid));
}

void FormingGroup::wait(os::Doorbell& bell, Ready ready, FunctionRef<Ranks()> needed) {
  needed_ = needed;
  until(bell, ready);
}

std::uint64_t FormingGroup::id() const { return parent_ != nullptr ? parent_->id() : 0; }

Identity FormingGroup::identity(int rank) const {
  if (parent_ != nullptr) return parent_->identity(in_parent(rank));
  return {.process = rank == me().rank ? process_state().process() : 0,
          .job_rank = request_.parent_ranks.empty() ? rank : in_parent(rank)};
}

std::vector<PeerState> FormingGroup::states(const Ranks& ranks) {
  std::vector<PeerState> states;
  for (const int rank : ranks) {
    states.push_back(parent_ != nullptr ? parent_->states({in_parent(rank)}).front() : PeerState{});
    states.back().rank = rank;
    states.back().job_rank = identity(rank).job_rank;
  }
  return states;
}

std::optional<Failure> FormingGroup::obstacle() {
  std::vector<Departure> gone;
  for (const int rank : awaited().ranks) {
    const auto process = followed_.find(rank);
    if (parent_ != nullptr) {
      for (const Departure& each : parent_->departures({in_parent(rank)})) {
        gone.push_back({rank, each.job_rank, each.how});
      }
    } else if (process != followed_.end() && process->second.ended()) {
      gone.push_back({rank, identity(rank).job_rank, process->second.how_it_ended()});
    }
  }
  if (parent_ != nullptr && parent_->messages_have_failed() &&
      parent_->cause().kind == Failure::Kind::deadlock) {
    return parent_->cause();
  }
  return gone.empty() ? std::nullopt : std::optional(explain_loss(waiting(), gone));
}

}  // namespace instep::detail
