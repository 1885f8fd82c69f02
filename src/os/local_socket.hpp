// Packets and descriptors between processes of one user, on abstract Unix sockets. Nothing blocks.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "os/fd.hpp"

namespace instep::os {

struct Packet {
  std::string bytes;  ///< Empty when the other end has closed.
  std::vector<Fd> fds;
};

/// Empty if the name is taken.
Fd listen_locally(const std::string& name);
/// Empty if nobody is waiting. Other users' connections are dropped.
Fd accept_locally(const Fd& listener);
/// Empty if nobody listens yet. Throws if the listener is another user's.
Fd connect_locally(const std::string& name);

/// The process at the other end of a Unix socket that another program has passed to this one.
std::optional<int> peer_process(int socket);

/// False if there is no room yet. A packet to a closed socket counts as sent.
bool send_packet(const Fd& socket, const std::string& bytes, std::span<const int> fds = {});
std::optional<Packet> receive_packet(const Fd& socket);

}  // namespace instep::os
