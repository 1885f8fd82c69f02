// Ranks that are forming a group, and the waits that this takes.
#pragma once

#include "bootstrap/join.hpp"
#include "bootstrap/peer_info.hpp"
#include "cluster/connection.hpp"
#include "monitor/detached.hpp"
#include "monitor/wait.hpp"

namespace instep::detail {

/// What is known of them comes from the parent group, if there is one, and else from the kernel: a
/// rank of this host has a process, and one of another a port. Both outlast a stop, but not death.
class FormingGroup final : public Members, public Wait, public Waiter {
 public:
  /// `step` names the waits in errors.
  explicit FormingGroup(const JoinRequest& request, std::string step = "the set-up");

  [[nodiscard]] const JoinRequest& request() const { return request_; }
  [[nodiscard]] const PeerInfo& own_info() const { return own_info_; }
  /// What has ended a wait, for this rank to tell the others.
  [[nodiscard]] const std::optional<Failure>& failure() const { return failure_; }

  /// From now on, the loss of `rank` ends every wait.
  void watch(int rank, const PeerInfo& info);

  /// Once all are known: the group itself will watch those on other hosts.
  void watch_only(const Ranks& ranks, const std::vector<PeerInfo>& infos);

  void wait(os::Doorbell& bell, Ready ready, FunctionRef<Ranks()> needed) override;
  /// Returns once `work` has, and throws what it throws.
  void await(const Detached& work, FunctionRef<Ranks()> needed);

  /// The parent's, or 0.
  [[nodiscard]] std::uint64_t id() const override;
  [[nodiscard]] Identity identity(int rank) const override;
  std::vector<PeerState> states(const Ranks& ranks) override;
  void collect(Reports& /*reports*/) override {}
  Failure record(const Failure& failure) override { return *(failure_ = failure); }
  void leave(const std::string& /*how*/) override {}

  std::optional<Failure> obstacle() override;
  Awaited awaited() override { return {.ranks = needed_.value()()}; }
  std::string call() override { return step_; }
  Site site() override { return runtime().site(); }

 private:
  using Clock = std::chrono::steady_clock;

  struct Watched {
    PeerInfo info;
    std::optional<os::ProcessHandle> process = std::nullopt;
    std::unique_ptr<Connection> probe = {};  ///< A connection to its port that carries nothing.
    Clock::time_point since = Clock::now();
    bool reconnected = false;
    std::optional<std::string> loss = std::nullopt;
  };

  [[nodiscard]] int in_parent(int rank) const {
    return request_.parent_ranks.at(static_cast<std::size_t>(rank));
  }
  [[nodiscard]] int job_rank_of(int rank) const;
  [[nodiscard]] std::optional<std::string> loss_of(Watched& peer) const;
  std::vector<Departure> departures();

  const JoinRequest& request_;
  std::string step_;
  GroupState* parent_;
  PeerInfo own_info_;
  std::map<int, Watched> watched_;
  std::optional<Clock::time_point> first_loss_;
  std::optional<FunctionRef<Ranks()>> needed_;
  std::optional<Failure> failure_;
};

}  // namespace instep::detail
