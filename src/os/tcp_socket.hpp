// TCP sockets that never block, and finding hosts and addresses, which may.
#pragma once

#include <chrono>
#include <cstdint>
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

enum class Dialling : std::uint8_t { pending, open, refused, failed };
/// A failure shows only once.
Dialling state_of_dialling(const Fd& socket);

/// Returns the count that was written, which is 0 on a connection that has ended.
std::size_t write_some(const Fd& socket, std::string_view bytes);
/// Returns false once the connection has ended.
bool read_some(const Fd& socket, std::string& received, std::size_t most);

/// Sends small writes at once, and has the kernel probe the other host whenever it is quiet.
void keep_in_touch(const Fd& socket, std::chrono::seconds interval);
/// Since the other host's kernel was last heard. It answers even for a stopped process.
std::chrono::milliseconds silence_of(const Fd& socket);
/// What was written, and that kernel has yet to acknowledge.
std::size_t undelivered_bytes(const Fd& socket);
/// Whether data is on its way unanswered, rather than waiting for room at the receiver.
bool is_retransmitting(const Fd& socket);

}  // namespace instep::os
