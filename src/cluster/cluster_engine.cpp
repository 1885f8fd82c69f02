#include "cluster/cluster_engine.hpp"

namespace instep::detail {

ClusterEngine::ClusterEngine(Roster& roster, std::vector<Ranks> hosts,
                             std::map<int, Contact> contacts, const Settings& settings,
                             const kernels::Kernels& kernels, std::size_t chunk_bytes)
    : roster_(roster),
      host_(roster.party(), kernels),
      control_(roster, std::move(contacts), settings, chunk_bytes),
      leaders_(roster, std::move(hosts), control_),
      levels_{.host = host_,
              .leaders = leaders_,
              .kernels = kernels,
              .me = roster.me(),
              .chunk_bytes = chunk_bytes} {}

std::uint64_t ClusterEngine::agree(const Call& call, Waiter& waiter) {
  // No rank anywhere can finish before this host has gathered, so any loss ends this first wait.
  const Pledge here = host_.agree(pledge_of(call, roster_.me()), waiter, roster_.everyone());
  Pledge all;
  if (leaders_.includes_me()) {
    for (const Pledge& there : leaders_.tell(std::vector(leaders_.hosts().size(), here), waiter)) {
      if (there.fingerprint != here.fingerprint) throw Disagreement();
      all.merge(there);
    }
    if (all.balance != 0) throw Disagreement();
  }
  levels_.share(all.longest, waiter);
  return all.longest;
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
  const int seat = roster_.seat_of(peer);
  return seat < 0 ? control_.link(peer) : host_.link(seat);
}

void ClusterEngine::attach(const std::shared_ptr<Network>& network) {
  control_.attach(network);
  leaders_.attach(network);
}

std::int64_t ClusterEngine::add(int owner, int counter, std::int64_t amount, Waiter& waiter) {
  if (const int seat = roster_.seat_of(owner); seat >= 0) {
    return host_.add(seat, counter, amount, waiter);
  }
  const std::uint64_t request = control_.request_add(owner, counter, amount);
  std::optional<std::int64_t> earlier;
  waiter.wait(
      roster_.own_seat().bell, [&] { return (earlier = control_.take_sum(request)).has_value(); },
      [&] { return Ranks{owner}; });
  return earlier.value_or(0);
}

}  // namespace instep::detail
