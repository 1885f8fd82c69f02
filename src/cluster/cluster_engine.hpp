// The collectives of several hosts: shared memory within each, and one leader each between them.
#pragma once

#include "cluster/hierarchy.hpp"

namespace instep::detail {

class ClusterEngine final : public Engine {
 public:
  ClusterEngine(GroupState& group_state, Arena arena, Sequence sequence, std::vector<Ranks> hosts,
                std::shared_ptr<Control> control, const kernels::Kernels& kernels,
                std::size_t chunk_bytes);

  void run(const Call& call, Waiter& waiter) override;
  Link& link(int peer) override;
  void attach(const std::shared_ptr<Network>& network) override;
  std::int64_t add(int owner, int counter, std::int64_t amount, Waiter& waiter) override;

 private:
  /// Returns the longest block of the call, once all ranks have made it alike.
  std::uint64_t agree(const Call& call, Waiter& waiter);

  GroupState& group_state_;
  HostEngine host_;
  std::shared_ptr<Control> control_;  // Serves both sequences.
  Leaders leaders_;
  Hierarchy levels_;
};

}  // namespace instep::detail
