#include "cluster/leaders.hpp"

namespace instep::detail {
namespace {

/// A transfer fails when a peer dies. This long is left for the control channel to say who.
constexpr std::chrono::seconds patience_for_cause{2};

}  // namespace

Leaders::Leaders(const Roster& roster, std::vector<Ranks> hosts, Control& control)
    : roster_(roster),
      hosts_(std::move(hosts)),
      host_of_(roster.everyone().size()),
      control_(control) {
  for (std::size_t host = 0; host < hosts_.size(); ++host) {
    for (const int rank : hosts_[host]) host_of_[static_cast<std::size_t>(rank)] = host;
  }
}

std::vector<Pledge> Leaders::tell(std::vector<Pledge> words, Waiter& waiter) {
  std::vector<std::size_t> silent;
  for (std::size_t host = 0; host < hosts_.size(); ++host) {
    if (host == own_host()) continue;
    control_.send_word(hosts_[host].front(), words[host]);
    silent.push_back(host);
  }
  const auto all_heard = [&] {
    std::erase_if(silent, [&](std::size_t host) {
      const auto word = control_.take_word(hosts_[host].front());
      if (word) words[host] = *word;
      return word.has_value();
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
  waiter.wait(roster_.own_seat().bell, all_heard, needed);
  return words;
}

bool Leaders::has_landed() {
  const std::scoped_lock lock(mutex_);
  if (!outcome_) return false;
  if (outcome_->complaint && std::chrono::steady_clock::now() - outcome_->at > patience_for_cause) {
    throw Error("the network between the hosts failed: " + *outcome_->complaint);
  }
  return !outcome_->complaint;
}

void Leaders::transfer(const std::vector<std::span<std::byte>>& sends,
                       const std::vector<std::span<std::byte>>& receives, Waiter& waiter) {
  if (!network_) throw Error("this group spans hosts, but has no network to carry its data");
  os::Doorbell& bell = roster_.own_seat().bell;
  Shipment shipment{.network = network_,
                    .lane = collective_lane,
                    .sends = {},
                    .receives = {},
                    .memory = buffers_,
                    .on_end = [this, &bell](const auto& complaint) {
                      const std::scoped_lock lock(mutex_);
                      outcome_ = {complaint, std::chrono::steady_clock::now()};
                      bell.ring();
                    }};
  // Each leader starts with the next host, so that they do not all address the same one at once.
  for (std::size_t turn = 1; turn < hosts_.size(); ++turn) {
    const std::size_t host = (own_host() + turn) % hosts_.size();
    if (!sends[host].empty()) shipment.sends.push_back({sends[host], hosts_[host].front()});
    if (!receives[host].empty())
      shipment.receives.push_back({receives[host], hosts_[host].front()});
  }
  {
    const std::scoped_lock lock(mutex_);
    outcome_.reset();
  }
  courier_.submit(std::move(shipment));
  waiter.wait(bell, [&] { return has_landed(); }, [&] { return roster_.everyone(); });
  tell(std::vector<Pledge>(hosts_.size()), waiter);
}

}  // namespace instep::detail
