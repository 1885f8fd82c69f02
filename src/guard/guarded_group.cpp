#include "guard/guarded_group.hpp"

#include <algorithm>

namespace instep::detail {
namespace {

Position position_in(const Ranks& job_ranks, Position in_job) {
  const auto me = std::ranges::find(job_ranks, in_job.rank);
  if (me == job_ranks.end() || std::ranges::min(job_ranks) < 0 ||
      std::ranges::max(job_ranks) >= in_job.size) {
    throw std::invalid_argument("a guarded group must hold this rank, and only ranks of the job");
  }
  return {static_cast<int>(me - job_ranks.begin()), static_cast<int>(job_ranks.size())};
}

}  // namespace

GuardedGroup::GuardedGroup(GroupState& job, std::string name, Ranks job_ranks, std::uint64_t key)
    : Members(job.process_state(), std::move(name), position_in(job_ranks, job.me())),
      job_(job),
      job_ranks_(std::move(job_ranks)),
      key_(key) {
  for (int rank = 0; rank < me().size; ++rank) {
    if (rank != me().rank) others_.push_back(rank);
    spans_hosts_ = spans_hosts_ || job.local_rank_of(job_rank(rank)) < 0;
  }
}

std::vector<PeerState> GuardedGroup::states(const Ranks& ranks) {
  Ranks in_job = ranks;
  for (int& rank : in_job) rank = job_rank(rank);
  std::vector<PeerState> states = job_.states(in_job);
  for (std::size_t i = 0; i < ranks.size(); ++i) states[i].rank = ranks[i];
  return states;
}

Failure GuardedGroup::record(const Failure& failure) {
  Failure at_once = failure;
  at_once.call = 0;
  return job_.record(at_once);
}

}  // namespace instep::detail
