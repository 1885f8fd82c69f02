#include "bootstrap/connect.hpp"

#include <list>

#include "call/wire.hpp"
#include "diagnosis/words.hpp"
#include "os/tcp_socket.hpp"

namespace instep::detail {
namespace {

struct Token {
  std::uint64_t high = 0;
  std::uint64_t low = 0;

  bool operator==(const Token&) const = default;
  static auto fields(auto& self) { return std::tie(self.high, self.low); }
};

struct Listing {
  std::string address;
  int port = 0;
  Token token;

  static auto fields(auto& self) { return std::tie(self.address, self.port, self.token); }
};

/// Each end sends one, with the token of the other.
struct Greeting {
  Token token;
  int rank = 0;
  Identity identity;

  static auto fields(auto& self) { return std::tie(self.token, self.rank, self.identity); }
};

struct Handshake {
  os::Fd socket;
  int rank;  ///< Negative for a caller that has not yet proved who it is.
  std::string unsent = {};
  std::string received = {};
};

class Connector {
 public:
  Connector(const GroupState& group_state, const Settings& settings, const std::string& address,
            Publish publish)
      : group_state_(group_state), settings_(settings), listener_(os::listen_on(address)) {
    const Listing mine{address, os::port_of(listener_), {os::random_number(), os::random_number()}};
    for (const std::string& bytes : publish(wire::encode(mine))) {
      listings_.push_back(wire::decode<Listing>(bytes).value_or(Listing{}));
    }
    start_ = std::chrono::steady_clock::now();  // Every rank has arrived, so none is merely slow.
    for (int rank = 0; rank < group_state.me().rank; ++rank) {
      if (group_state.local_rank_of(rank) >= 0) continue;
      const Listing& theirs = listing(rank);
      open_.push_back({os::connect_to(theirs.address, theirs.port), rank, greeting_for(rank)});
    }
  }

  bool advance() {
    constexpr std::size_t spare = 64;  // Silent strangers beyond these push out the oldest.
    while (os::Fd socket = os::accept_from(listener_)) {
      open_.push_back({std::move(socket), -1});
      std::erase_if(open_, [&, excess = open_.size() >
                                        listings_.size() + spare](const Handshake& each) mutable {
        return each.rank < 0 && std::exchange(excess, false);
      });
    }
    for (auto each = open_.begin(); each != open_.end();) {
      each = is_over(*each) ? open_.erase(each) : std::next(each);
    }
    const Ranks absent = missing();
    if (!absent.empty() && std::chrono::steady_clock::now() - start_ > settings_.host_timeout) {
      unreachable(absent.front());
    }
    return absent.empty();
  }

  [[nodiscard]] Ranks missing() const {
    Ranks ranks = group_state_.everyone();
    std::erase_if(ranks, [&](int rank) { return !is_expected(rank); });
    return ranks;
  }

  std::map<int, Contact> take_contacts() { return std::move(contacts_); }

 private:
  [[nodiscard]] const Listing& listing(int rank) const {
    return listings_.at(static_cast<std::size_t>(rank));
  }

  [[nodiscard]] bool is_expected(int rank) const {
    return rank >= 0 && rank < group_state_.me().size && group_state_.local_rank_of(rank) < 0 &&
           !contacts_.contains(rank);
  }

  [[nodiscard]] std::string greeting_for(int rank) const {
    const int me = group_state_.me().rank;
    return wire::encode(Greeting{listing(rank).token, me, group_state_.identity(me)});
  }

  [[noreturn]] void unreachable(int rank) const {
    throw PeerLostError("no connection between " + rank_list({group_state_.me().rank}) + " at " +
                            listing(group_state_.me().rank).address + " and " + rank_list({rank}) +
                            " at " + listing(rank).address +
                            ": it has ended, or the hosts need INSTEP_ADDRESS or an open firewall",
                        {rank});
  }

  /// Whether the handshake has become a contact, or is to be dropped.
  bool is_over(Handshake& shake) {
    static const std::size_t greeting_bytes = wire::encode(Greeting{}).size();
    const bool open =
        os::write_some(shake.socket, shake.unsent) &&
        os::read_some(shake.socket, shake.received, greeting_bytes - shake.received.size());
    const auto greeting = wire::decode<Greeting>(shake.received);
    if (open && !greeting) return false;
    const bool proved = greeting && greeting->token == listing(group_state_.me().rank).token &&
                        is_expected(greeting->rank);
    if (!proved && shake.rank >= 0) unreachable(shake.rank);
    if (!proved) return true;
    if (shake.rank < 0) {
      std::string answer = greeting_for(greeting->rank);
      os::write_some(shake.socket, answer);  // A new socket has room for it.
    }
    contacts_.emplace(greeting->rank, Contact{std::move(shake.socket), greeting->identity});
    return true;
  }

  const GroupState& group_state_;
  const Settings& settings_;
  os::Fd listener_;
  std::vector<Listing> listings_;
  std::list<Handshake> open_;
  std::map<int, Contact> contacts_;
  std::chrono::steady_clock::time_point start_;
};

}  // namespace

std::string choose_address(const Settings& settings, const std::string& store_host,
                           bool one_machine) {
  if (!settings.address.empty()) {
    auto address = os::address_of_interface(settings.address);
    if (!address) address = os::address_of_name(settings.address);
    if (address) return *address;
    throw std::invalid_argument("INSTEP_ADDRESS (or GLOO_SOCKET_IFNAME) is \"" + settings.address +
                                "\", which is neither an interface nor an address");
  }
  if (one_machine) return "127.0.0.1";
  // On the store_host's own host, its name often stands for the loopback.
  auto address = store_host.empty() ? std::nullopt : os::address_towards(store_host);
  if (!address || os::is_loopback(*address)) address = os::address_of_interface("");
  if (!address) throw Error("this host has no network address; set INSTEP_ADDRESS");
  return *address;
}

std::map<int, Contact> connect_hosts(const GroupState& group_state, const Settings& settings,
                                     const std::string& address, Publish publish, Waiter& waiter) {
  Connector connector(group_state, settings, address, publish);
  os::Doorbell unrung;
  waiter.wait(unrung, [&] { return connector.advance(); }, [&] { return connector.missing(); });
  return connector.take_contacts();
}

}  // namespace instep::detail
