#include "cluster/leaders.hpp"

#include <bit>

#include "diagnosis/patience.hpp"
#include "monitor/detached.hpp"
#include "monitor/process_state.hpp"

namespace instep::detail {
namespace {

struct Opening {
  CallDigest digest;
  Instant::rep age = 0;          ///< Clocks differ between hosts, but spans of time do not.
  std::uint64_t gloo_group = 0;  ///< The one that all have taken, or 0.

  static auto fields(auto& self) { return std::tie(self.digest, self.age, self.gloo_group); }
};

}  // namespace

Leaders::Leaders(GroupState& group_state, Sequence sequence, std::vector<Ranks> hosts,
                 Control& control, OpenNetwork open_network)
    : group_state_(group_state),
      sequence_(sequence),
      hosts_(std::move(hosts)),
      host_of_(group_state.everyone().size()),
      control_(control),
      open_network_(std::move(open_network)),
      pool_(NetworkPool::of(group_state.process_state().process())) {
  for (std::size_t host = 0; host < hosts_.size(); ++host) {
    for (const int rank : hosts_[host]) host_of_[static_cast<std::size_t>(rank)] = host;
    processes_ = hash_with(processes_, group_state.identity(hosts_[host].front()).process);
  }
  pool_->add_user(processes_);
}

Leaders::~Leaders() { pool_->remove_user(processes_); }

HostDigest Leaders::begin(const HostDigest& own, bool has_data, Waiter& waiter) {
  call_ = number_of(index_of(sequence_), place_of(call_) + 1);
  control_.relay().note_call({call_, own.digest.fingerprint});
  if (has_data) gloo_group_ = pool_->take(processes_, last_gloo_group_);
  HostDigest all = own;
  std::uint64_t common = gloo_group_ ? gloo_group_->id() : 0;
  const auto pack = [&] {
    return wire::encode(Opening{all.digest, (Instant::clock::now() - all.began).count(), common});
  };
  const auto take = [&](const std::string& bytes, Side side) {
    const Opening theirs = wire::decode<Opening>(bytes).value();
    if (theirs.digest.fingerprint != own.digest.fingerprint) throw Disagreement();
    side == Side::all ? void(all.digest = theirs.digest) : all.digest.merge(theirs.digest);
    all.began = std::min(all.began, Instant::clock::now() - Instant::duration(theirs.age));
    if (theirs.gloo_group != common) common = 0;
  };
  recursive_doubling(pack, take, waiter);
  if (all.digest.balance != 0) throw Disagreement();
  all_have_gloo_group_ = common != 0;
  return all;
}

void Leaders::confirm(Waiter& waiter) {
  combine({}, std::plus<>(), waiter);
  is_confirmed_ = true;
}

void Leaders::end() {
  if (uses_gloo_group_ && !is_confirmed_) {
    if (gloo_group_) gloo_group_->stop();
    NetworkPool::retire(std::move(gloo_group_));
  }
  if (gloo_group_) pool_->give_back(std::move(gloo_group_));
  uses_gloo_group_ = is_confirmed_ = false;
}

std::string Leaders::combine(std::string own, Merge merge, Waiter& waiter) {
  const auto take = [&](std::string theirs, Side side) {
    if (side == Side::before) std::swap(own, theirs);
    own = side == Side::all ? std::move(theirs) : merge(std::move(own), std::move(theirs));
  };
  recursive_doubling([&] { return own; }, take, waiter);
  return own;
}

/// The first hosts pair up, so that a power of two is left for the hops.
void Leaders::recursive_doubling(FunctionRef<std::string()> pack,
                                 FunctionRef<void(std::string, Side)> take, Waiter& waiter) {
  const auto send = [&](std::size_t to) {
    control_.send_hop(hosts_[to].front(), sequence_, pack());
  };
  const std::size_t host = own_host();
  const std::size_t places = std::bit_floor(hosts_.size());
  const std::size_t pairs = hosts_.size() - places;
  const bool is_paired = host < 2 * pairs;
  if (is_paired && host % 2 == 1) {
    send(host - 1);
    return take(receive(host - 1, waiter), Side::all);
  }
  if (is_paired) take(receive(host + 1, waiter), Side::after);
  const std::size_t place = is_paired ? host / 2 : host - pairs;
  for (std::size_t bit = 1; bit < places; bit *= 2) {
    const std::size_t other = place ^ bit;
    const std::size_t partner = other < pairs ? 2 * other : other + pairs;
    send(partner);
    take(receive(partner, waiter), other < place ? Side::before : Side::after);
  }
  if (is_paired) send(host + 1);
}

std::string Leaders::receive(std::size_t host, Waiter& waiter) {
  const int sender = hosts_[host].front();
  std::optional<std::string> bytes;
  const auto needed = [&] {
    Ranks ranks = control_.relay().missing_from(call_);
    ranks.push_back(sender);
    ranks.insert(ranks.end(), hosts_[own_host()].begin(), hosts_[own_host()].end());
    std::ranges::sort(ranks);
    ranks.erase(std::ranges::unique(ranks).begin(), ranks.end());
    return ranks;
  };
  waiter.wait(
      group_state_.own_slot().bell,
      [&] { return (bytes = control_.take_hop(sender, sequence_)).has_value(); }, needed);
  return std::move(bytes).value_or("");
}

GlooGroup& Leaders::gloo_group(Waiter& waiter) {
  if (!std::exchange(uses_gloo_group_, true) && !all_have_gloo_group_) {
    NetworkPool::retire(std::move(gloo_group_));  // Another leader may have closed its end.
    gloo_group_ = new_gloo_group(waiter);
  }
  last_gloo_group_ = gloo_group_->id();
  return *gloo_group_;
}

std::unique_ptr<GlooGroup> Leaders::new_gloo_group(Waiter& waiter) {
  if (!open_network_) throw Error("this group spans hosts, but has no network to run its data");
  const auto network = std::make_shared<std::shared_ptr<Network>>();
  const Detached work([network, open = open_network_, host = static_cast<int>(own_host()),
                       hosts = static_cast<int>(hosts_.size())](const std::stop_token&) {
    *network = open(host, hosts);
  });
  waiter.wait(work.bell(), [&] { return work.done(); }, [&] { return group_state_.everyone(); });
  if (work.error()) std::rethrow_exception(work.error());

  const std::string all = combine(wire::encode((*network)->address()), std::plus<>(), waiter);
  std::vector<std::string> addresses(hosts_.size());
  for (std::string_view rest = all; std::string& address : addresses) wire::take(rest, address);
  (*network)->meet(addresses);
  return std::make_unique<GlooGroup>(hash_with(group_state_.id(), call_) | 1U, processes_,
                                     std::move(*network));
}

void Leaders::await(std::size_t chunk, Waiter& waiter) {
  const auto has_finished = [&] {
    const auto error = gloo_group_->error();
    if (error && Instant::clock::now() - error->at > patience::for_a_cause) {
      throw Error("the network between the hosts failed: " + error->text);
    }
    return gloo_group_->has_finished(chunk);
  };
  // No rank can finish this call before confirm(), so any loss ends the wait.
  waiter.sleep(gloo_group_->bell(), has_finished, [&] { return group_state_.everyone(); });
}

}  // namespace instep::detail
