#include "cluster/cluster_engine.hpp"

#include "monitor/process_state.hpp"

namespace instep::detail {

ClusterEngine::ClusterEngine(GroupState& group_state, Arena arena, Sequence sequence,
                             std::vector<Ranks> hosts, std::shared_ptr<Control> control,
                             const kernels::Kernels& kernels, std::size_t chunk_bytes)
    : group_state_(group_state),
      host_(group_state.local(), std::move(arena), sequence, kernels),
      control_(std::move(control)),
      leaders_(group_state, sequence, std::move(hosts), *control_),
      levels_{.host = host_,
              .leaders = leaders_,
              .kernels = kernels,
              .me = group_state.me(),
              .chunk_bytes = chunk_bytes} {}

std::uint64_t ClusterEngine::agree(const Call& call, Waiter& waiter) {
  const Instant arrived = Instant::clock::now();
  // Relaxed: the step below publishes it, and it changes only after the leader has shared.
  group_state_.own_slot().arrived[index_of(call.sequence)].store(arrived,
                                                                 std::memory_order_relaxed);
  // No rank anywhere can finish before this host has gathered, so any loss ends this first wait.
  HostDigest here{host_.agree(digest_of(call, group_state_.me()), waiter, group_state_.everyone()),
                  arrived};
  HostDigest all{.digest = {}, .began = arrived};
  if (leaders_.includes_me()) {
    for (int rank = 1; rank < std::ssize(group_state_.local().ranks); ++rank) {
      const auto& theirs = group_state_.local().status.slot(rank).arrived[index_of(call.sequence)];
      here.began = std::min(here.began, theirs.load(std::memory_order_relaxed));
    }
    for (const auto& [there, began] :
         leaders_.exchange(std::vector(leaders_.hosts().size(), here), waiter)) {
      if (there.fingerprint != here.digest.fingerprint) throw Disagreement();
      all.digest.merge(there);
      all.began = std::min(all.began, began);
    }
    if (all.digest.balance != 0) throw Disagreement();
  }
  levels_.share(all, waiter);
  group_state_.process_state().note_late(all.began, arrived);
  return all.digest.longest;
}

void ClusterEngine::run(const Call& call, Waiter& waiter) {
  const std::uint64_t longest = agree(call, waiter);
  if (reduces(call.operation)) {
    reduce_across(levels_, call, longest, waiter);
  } else {
    move_across(levels_, call, longest, waiter);
  }
}

Link& ClusterEngine::link(int peer) {
  const int local_rank = group_state_.local_rank_of(peer);
  return local_rank < 0 ? control_->link(peer) : host_.link(local_rank);
}

void ClusterEngine::attach(const std::shared_ptr<Network>& network) {
  control_->attach(network);
  leaders_.attach(network);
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
