// The collectives of several hosts: shared memory within each, and one leader each between them.
#pragma once

#include "cluster/hierarchy.hpp"

namespace instep::detail {

class ClusterEngine final : public Engine {
 public:
  /// What both sequences of a group are made of.
  struct Parts {
    GroupState& group_state;
    std::vector<Ranks> hosts;
    std::shared_ptr<Control> control;
    OpenNetwork open_network;
    const kernels::Kernels& kernels;
    std::size_t chunk_bytes;
  };

  ClusterEngine(const Parts& parts, Arena arena, Sequence sequence);

  /// The next call opens a network, so that a host which cannot is known before it matters.
  void try_network() { tries_network_ = true; }

  void run(const Call& call, Waiter& waiter) override;
  Link& link(int peer) override;
  std::int64_t add(int owner, int counter, std::int64_t amount, Waiter& waiter) override;

 private:
  /// Returns the longest block of the call, once all ranks have made it alike.
  std::uint64_t agree(const Call& call, Waiter& waiter);

  GroupState& group_state_;
  HostEngine host_;
  std::shared_ptr<Control> control_;  // Serves both sequences.
  Leaders leaders_;
  Hierarchy levels_;
  bool tries_network_ = false;
};

}  // namespace instep::detail
