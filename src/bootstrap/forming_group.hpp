// Ranks that are forming a group, and the waits that this takes.
#pragma once

#include <map>

#include "bootstrap/join.hpp"
#include "monitor/wait.hpp"

namespace instep::detail {

/// What is known of them comes from the parent group, if there is one. With it, a rank that died
/// or is stuck elsewhere is named while the new group is still forming.
class FormingGroup final : public Members, public Wait, public Waiter {
 public:
  explicit FormingGroup(const JoinRequest& request);

  /// Watches a rank of this host that has not yet joined any group with this one.
  void follow(int rank, int pid);

  void wait(os::Doorbell& bell, Ready ready, FunctionRef<Ranks()> needed) override;

  /// The parent's, or 0.
  [[nodiscard]] std::uint64_t id() const override;
  [[nodiscard]] Identity identity(int rank) const override;
  std::vector<PeerState> states(const Ranks& ranks) override;
  void collect(Reports& /*reports*/) override {}
  Failure record(const Failure& failure) override { return failure; }
  void leave(const std::string& /*how*/) override {}

  std::optional<Failure> obstacle() override;
  Awaited awaited() override { return {.ranks = needed_.value()()}; }
  std::string call() override { return "the set-up"; }
  Site site() override { return runtime().site(); }

 private:
  [[nodiscard]] int in_parent(int rank) const {
    return request_.parent_ranks.at(static_cast<std::size_t>(rank));
  }

  const JoinRequest& request_;
  GroupState* parent_;
  std::map<int, os::ProcessHandle> followed_;
  std::optional<FunctionRef<Ranks()>> needed_;
};

}  // namespace instep::detail
