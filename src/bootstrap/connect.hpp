// Opens a control connection to every rank on another host.
#pragma once

#include <list>

#include "bootstrap/peer_info.hpp"
#include "cluster/channel.hpp"

namespace instep::detail {

/// The address at which ranks within `extent` reach this one. Unless the settings name it, it is
/// the one on the route to the first of `known_hosts` that is another machine.
std::string choose_address(const Settings& settings, Extent extent,
                           const std::vector<std::string>& known_hosts);

/// Each rank calls the lower ones. Its own port admits only those who know its token.
class Connector {
 public:
  Connector(const GroupState& group_state, const std::vector<PeerInfo>& infos, os::Fd listener);

  std::map<int, Contact> connect(Waiter& waiter);

 private:
  struct Handshake {
    os::Fd socket;
    int rank;  ///< Negative for a caller that has not yet proved who it is.
    std::string unsent = {};
    std::string received = {};
  };

  [[nodiscard]] const Endpoint& endpoint(int rank) const {
    return infos_.at(static_cast<std::size_t>(rank)).endpoint;
  }
  [[nodiscard]] bool is_expected(int rank) const;
  [[nodiscard]] Ranks missing() const;
  [[nodiscard]] std::string greeting_for(int rank) const;
  void advance();
  bool is_over(Handshake& shake);

  const GroupState& group_state_;
  const std::vector<PeerInfo>& infos_;
  os::Fd listener_;
  std::list<Handshake> open_;
  std::map<int, Contact> contacts_;
};

}  // namespace instep::detail
