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
  std::size_t chunk_bytes;  ///< About the most that one chunk carries.
  std::vector<std::byte> scratch = {};

  [[nodiscard]] std::size_t local_size() const {
    return leaders.hosts()[leaders.own_host()].size();
  }

  /// Whether so many bytes of all hosts go by the control channel, with Leaders::combine.
  [[nodiscard]] bool is_small(std::size_t bytes, std::size_t limit) const {
    return bytes <= std::min(limit, chunk_bytes / 8);
  }

  /// What one chunk carries of a call of `bytes`.
  [[nodiscard]] std::size_t bytes_per_chunk(std::size_t bytes) const {
    return std::min(chunk_bytes, std::max(bytes / tuning::chunks_per_call,
                                          tuning::least_chunk_a_host * leaders.hosts().size()));
  }

  /// Gives every rank of this host the leader's `value`.
  template <class Value>
  void share(Value& value, Waiter& waiter) const {
    if (local_size() > 1) host.run(broadcast_call(std::span(&value, 1), 0, {}), waiter);
  }

  /// A chunk is `start`ed, `land`ed on the leader, and `hand`ed out. It lands only after later ones
  /// have started, so that the copying within a host overlaps the network.
  void run_chunks(std::size_t chunks, FunctionRef<void(std::size_t)> start,
                  FunctionRef<Buffer(std::size_t)> land,
                  FunctionRef<void(std::size_t, const Buffer&)> hand, Waiter& waiter) const {
    constexpr std::size_t lead = tuning::chunks_in_flight - 1;
    for (std::size_t turn = 0; turn < chunks + lead; ++turn) {
      if (turn < chunks) start(turn);
      if (turn < lead) continue;
      const Buffer landed = leaders.includes_me() ? land(turn - lead) : Buffer();
      if (leaders.includes_me() && turn + 1 == chunks + lead) leaders.confirm(waiter);
      hand(turn - lead, landed);
    }
  }
};

/// Both run a call on which all ranks have agreed, whose longest block has `longest` bytes.
void reduce_across(Hierarchy& levels, const Call& call, std::size_t longest, Waiter& waiter);
void move_across(Hierarchy& levels, const Call& call, std::size_t longest, Waiter& waiter);

}  // namespace instep::detail
