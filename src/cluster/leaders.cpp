#include "cluster/leaders.hpp"

namespace instep::detail {

Leaders::Leaders(const GroupState& group_state, Sequence sequence, std::vector<Ranks> hosts,
                 Control& control)
    : group_state_(group_state),
      sequence_(sequence),
      hosts_(std::move(hosts)),
      host_of_(group_state.everyone().size()),
      control_(control) {
  for (std::size_t host = 0; host < hosts_.size(); ++host) {
    for (const int rank : hosts_[host]) host_of_[static_cast<std::size_t>(rank)] = host;
  }
}

std::vector<HostDigest> Leaders::exchange(std::vector<HostDigest> digests, Waiter& waiter) {
  std::vector<std::size_t> silent;
  for (std::size_t host = 0; host < hosts_.size(); ++host) {
    if (host == own_host()) continue;
    control_.send_digest(hosts_[host].front(), sequence_, digests[host]);
    silent.push_back(host);
  }
  const auto all_heard = [&] {
    std::erase_if(silent, [&](std::size_t host) {
      const auto digest = control_.take_digest(hosts_[host].front(), sequence_);
      if (digest) digests[host] = *digest;
      return digest.has_value();
    });
    return silent.empty();
  };
  // A host that has spoken may already have finished the call, and its ranks are free to go.
  const auto needed = [&] {
    Ranks ranks = hosts_[own_host()];
    for (const std::size_t host : silent) {
      ranks.insert(ranks.end(), hosts_[host].begin(), hosts_[host].end());
    }
    return ranks;
  };
  waiter.wait(group_state_.own_slot().bell, all_heard, needed);
  return digests;
}

bool Leaders::has_finished() {
  const std::scoped_lock lock(mutex_);
  if (error_ && error_->stays_unexplained()) {
    throw Error("the network between the hosts failed: " + error_->text);
  }
  return finished_;
}

void Leaders::transfer(const std::vector<std::span<std::byte>>& sends,
                       const std::vector<std::span<std::byte>>& receives, Waiter& waiter) {
  if (!network_) throw Error("this group spans hosts, but has no network to run its data");
  os::Doorbell& bell = group_state_.own_slot().bell;
  Transfer transfer{.network = network_,
                    .lane = collective_lane(sequence_),
                    .sends = {},
                    .receives = {},
                    .memory = buffers_,
                    .on_end = [this, &bell](const auto& error) {
                      const std::scoped_lock lock(mutex_);
                      finished_ = !error;
                      if (error) error_ = NetworkError{*error};
                      bell.ring();
                    }};
  // Each leader starts with the next host, so that they do not all address the same one at once.
  for (std::size_t turn = 1; turn < hosts_.size(); ++turn) {
    const std::size_t host = (own_host() + turn) % hosts_.size();
    if (!sends[host].empty()) transfer.sends.push_back({sends[host], hosts_[host].front()});
    if (!receives[host].empty())
      transfer.receives.push_back({receives[host], hosts_[host].front()});
  }
  {
    const std::scoped_lock lock(mutex_);
    finished_ = false;
  }
  transfers_.submit(std::move(transfer));
  waiter.wait(bell, [&] { return has_finished(); }, [&] { return group_state_.everyone(); });
  exchange(std::vector<HostDigest>(hosts_.size()), waiter);
}

}  // namespace instep::detail
