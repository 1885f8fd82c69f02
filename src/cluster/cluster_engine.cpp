#include "cluster/cluster_engine.hpp"

#include "monitor/process_state.hpp"

namespace instep::detail {

ClusterEngine::ClusterEngine(const Parts& parts, Arena arena, Sequence sequence)
    : group_state_(parts.group_state),
      host_(group_state_.local(), std::move(arena), sequence, parts.kernels),
      control_(parts.control),
      leaders_(group_state_, sequence, parts.hosts, *control_, parts.open_network),
      levels_{.host = host_,
              .leaders = leaders_,
              .kernels = parts.kernels,
              .me = group_state_.me(),
              .chunk_bytes = parts.chunk_bytes} {}

std::uint64_t ClusterEngine::agree(const Call& call, Waiter& waiter) {
  const Instant arrived = Instant::clock::now();
  // Relaxed: the step below publishes it, and it changes only after the leader has shared.
  group_state_.own_slot().arrived[index_of(call.sequence)].store(arrived,
                                                                 std::memory_order_relaxed);
  // No rank anywhere can finish before this host has gathered, so any loss ends this first wait.
  HostDigest digest{
      host_.agree(digest_of(call, group_state_.me()), waiter, group_state_.everyone()), arrived};
  if (leaders_.includes_me()) {
    for (int rank = 1; rank < std::ssize(group_state_.local().ranks); ++rank) {
      const auto& theirs = group_state_.local().status.slot(rank).arrived[index_of(call.sequence)];
      digest.began = std::min(digest.began, theirs.load(std::memory_order_relaxed));
    }
    digest = leaders_.begin(digest, call.operation != Operation::barrier, waiter);
    if (std::exchange(tries_network_, false)) {
      leaders_.gloo_group(waiter);
      leaders_.confirm(waiter);
    }
  }
  levels_.share(digest, waiter);
  group_state_.process_state().note_late(digest.began, arrived);
  return digest.digest.longest;
}

void ClusterEngine::run(const Call& call, Waiter& waiter) {
  try {
    if (const std::uint64_t longest = agree(call, waiter); longest > 0) {
      (reduces(call.operation) ? reduce_across : move_across)(levels_, call, longest, waiter);
    }
    leaders_.end();
  } catch (...) {
    leaders_.end();
    throw;
  }
}

Link& ClusterEngine::link(int peer) {
  const int local_rank = group_state_.local_rank_of(peer);
  return local_rank < 0 ? control_->link(peer) : host_.link(local_rank);
}

std::int64_t ClusterEngine::add(int owner, int counter, std::int64_t amount, Waiter& waiter) {
  if (const int local_rank = group_state_.local_rank_of(owner); local_rank >= 0) {
    return host_.add(local_rank, counter, amount, waiter);
  }
  const std::uint64_t request = control_->request_add(owner, counter, amount);
  std::optional<std::int64_t> earlier;
  waiter.wait(
      group_state_.own_slot().bell,
      [&] { return (earlier = control_->take_sum(request)).has_value(); },
      [&] { return Ranks{owner}; });
  return earlier.value_or(0);
}

}  // namespace instep::detail
