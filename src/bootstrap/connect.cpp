#include "bootstrap/connect.hpp"

#include <algorithm>

#include "call/wire.hpp"
#include "os/tcp_socket.hpp"

namespace instep::detail {
namespace {

/// Each end sends one, with the token of the other.
struct Greeting {
  std::uint64_t token_high = 0;
  std::uint64_t token_low = 0;
  int rank = 0;
  Identity identity;

  static auto fields(auto& self) {
    return std::tie(self.token_high, self.token_low, self.rank, self.identity);
  }
};

}  // namespace

std::string choose_address(const Settings& settings, Extent extent,
                           const std::vector<std::string>& known_hosts) {
  if (!settings.address.empty()) {
    auto address = os::address_of_interface(settings.address);
    if (!address) address = os::address_of_name(settings.address);
    if (address) return *address;
    throw std::invalid_argument("INSTEP_ADDRESS (or GLOO_SOCKET_IFNAME) is \"" + settings.address +
                                "\", which is neither an interface nor an address");
  }
  if (extent != Extent::network) return "127.0.0.1";
  for (const std::string& host : known_hosts) {
    // On the store's own host, its name often stands for the loopback.
    const auto address = host.empty() ? std::nullopt : os::address_towards(host);
    if (address && !os::is_loopback(*address)) return *address;
  }
  if (const auto address = os::address_of_interface("")) return *address;
  throw Error("this host has no network address; set INSTEP_ADDRESS");
}

Connector::Connector(const GroupState& group_state, const std::vector<PeerInfo>& infos,
                     os::Fd listener)
    : group_state_(group_state), infos_(infos), listener_(std::move(listener)) {}

std::map<int, Contact> Connector::connect(Waiter& waiter) {
  os::Doorbell unrung;
  waiter.wait(
      unrung,
      [&] {
        advance();
        return missing().empty();
      },
      [&] { return missing(); });
  return std::move(contacts_);
}

/// A call that fails is made again; whether its rank is lost is for the waiter to find.
void Connector::advance() {
  for (const int rank : missing()) {
    if (rank > group_state_.me().rank || std::ranges::count(open_, rank, &Handshake::rank) > 0)
      continue;
    open_.push_back(
        {os::connect_to(endpoint(rank).address, endpoint(rank).port), rank, greeting_for(rank)});
  }
  // Each rank may call once and probe once. Silent callers beyond these push out the oldest.
  const std::size_t most_open = (2 * infos_.size()) + 64;
  while (os::Fd socket = os::accept_from(listener_)) {
    open_.push_back({std::move(socket), -1});
    if (open_.size() > most_open) open_.erase(std::ranges::find(open_, -1, &Handshake::rank));
  }
  for (auto each = open_.begin(); each != open_.end();) {
    each = is_over(*each) ? open_.erase(each) : std::next(each);
  }
}

bool Connector::is_expected(int rank) const {
  return rank >= 0 && rank < group_state_.me().size && group_state_.local_rank_of(rank) < 0 &&
         !contacts_.contains(rank);
}

Ranks Connector::missing() const {
  Ranks ranks = group_state_.everyone();
  std::erase_if(ranks, [&](int rank) { return !is_expected(rank); });
  return ranks;
}

std::string Connector::greeting_for(int rank) const {
  const int me = group_state_.me().rank;
  return wire::encode(
      Greeting{endpoint(rank).token_high, endpoint(rank).token_low, me, group_state_.identity(me)});
}

/// Whether the handshake has become a contact, or is to be dropped.
bool Connector::is_over(Handshake& shake) {
  static const std::size_t greeting_bytes = wire::encode(Greeting{}).size();
  const bool open =
      os::write_some(shake.socket, shake.unsent) &&
      os::read_some(shake.socket, shake.received, greeting_bytes - shake.received.size());
  const auto greeting = wire::decode<Greeting>(shake.received);
  if (!greeting) return !open;
  const Endpoint& own = endpoint(group_state_.me().rank);
  if (greeting->token_high != own.token_high || greeting->token_low != own.token_low ||
      !is_expected(greeting->rank)) {
    return true;
  }
  if (shake.rank < 0) {
    std::string answer = greeting_for(greeting->rank);
    os::write_some(shake.socket, answer);  // A new socket has room for it.
  }
  contacts_.emplace(greeting->rank, Contact{std::move(shake.socket), greeting->identity});
  return true;
}

}  // namespace instep::detail
