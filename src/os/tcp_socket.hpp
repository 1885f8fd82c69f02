// TCP sockets that never block, and finding hosts and addresses, which may.
#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <string_view>

#include "os/fd.hpp"

namespace instep::os {

/// Addresses are numeric text. Each of these is empty if there is none.
std::optional<std::string> address_of_name(const std::string& name);
std::optional<std::string> address_towards(const std::string& host);
/// With an empty name, that of the first interface that has a carrier and is not the loopback.
std::optional<std::string> address_of_interface(const std::string& name);
bool is_loopback(const std::string& address);

/// Tries each address of `host`, for some seconds at most.
bool accepts_connections(const std::string& host, int port);

Fd listen_on(const std::string& address);
int port_of(const Fd& listener);
/// Empty if nobody is waiting.
Fd accept_from(const Fd& listener);
/// Starts to connect. A failure shows in the first read or write.
Fd connect_to(const std::string& address, int port);

/// Both return false once the connection has ended. `pending` loses what was written.
bool write_some(const Fd& socket, std::string& pending);
bool read_some(const Fd& socket, std::string& received, std::size_t most);

/// Sends small writes at once, and has the kernel probe the other host whenever it is quiet.
void keep_in_touch(const Fd& socket, std::chrono::seconds interval);
/// Since the other host's kernel was last heard. It answers even for a stopped process.
std::chrono::milliseconds silence_of(const Fd& socket);

}  // namespace instep::os
