// A group of another backend, as a view of the job's ranks.
#pragma once

#include "monitor/group_state.hpp"

namespace instep::detail {

class GuardedGroup final : public Members {
 public:
  /// `key` is the same on all members, and differs for every other group.
  GuardedGroup(GroupState& job, std::string name, Ranks job_ranks, std::uint64_t key);

  [[nodiscard]] std::uint64_t key() const { return key_; }
  [[nodiscard]] int job_rank(int rank) const { return job_ranks_[static_cast<std::size_t>(rank)]; }
  [[nodiscard]] const Ranks& job_ranks() const { return job_ranks_; }
  [[nodiscard]] const Ranks& others() const { return others_; }
  [[nodiscard]] bool spans_hosts() const { return spans_hosts_; }
  /// Whether its collectives are checked by a Tally. Among few ranks, telling each is as cheap.
  [[nodiscard]] bool tallies() const { return spans_hosts_ && job_ranks_.size() > 4; }

  /// The job's, since a failure ends all guarded groups.
  [[nodiscard]] std::uint64_t id() const override { return job_.id(); }
  [[nodiscard]] Identity identity(int rank) const override { return job_.identity(job_rank(rank)); }
  std::vector<PeerState> states(const Ranks& ranks) override;
  void collect(Reports& reports) override { job_.collect(reports); }
  Failure record(const Failure& failure) override;
  void leave(const std::string& how) override { job_.leave(how); }

 private:
  GroupState& job_;
  Ranks job_ranks_;
  Ranks others_;
  std::uint64_t key_;
  bool spans_hosts_ = false;
};

}  // namespace instep::detail
