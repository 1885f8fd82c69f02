// The two levels from which a collective across hosts is composed.
#pragma once

#include "cluster/leaders.hpp"
#include "host/host_engine.hpp"

namespace instep::detail {

struct Hierarchy {
  HostEngine& host;
  Leaders& leaders;
  const kernels::Kernels& kernels;
  Position me;
  std::size_t chunk_bytes;  ///< About what one round carries.
  std::vector<std::byte> scratch = {};

  [[nodiscard]] std::size_t local_size() const {
    return leaders.hosts()[leaders.own_host()].size();
  }

  /// Gives every rank of this host the leader's `value`.
  template <class Value>
  void share(Value& value, Waiter& waiter) const {
    if (local_size() > 1) host.run(broadcast_call(std::span(&value, 1), 0, {}), waiter);
  }
};

/// Both run a call on which all ranks have agreed, whose longest block has `longest` bytes.
void reduce_across(Hierarchy& levels, const Call& call, std::size_t longest, Waiter& waiter);
void move_across(Hierarchy& levels, const Call& call, std::size_t longest, Waiter& waiter);

}  // namespace instep::detail
