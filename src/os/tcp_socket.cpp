#include "os/tcp_socket.hpp"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <memory>

namespace instep::os {
namespace {

using Resolved = std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)>;

Resolved resolve(const std::string& host, int port, int flags = 0) {
  addrinfo wanted{};
  wanted.ai_flags = flags;
  wanted.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  const int error = ::getaddrinfo(host.c_str(), std::to_string(port).c_str(), &wanted, &found);
  return {error == 0 ? found : nullptr, ::freeaddrinfo};
}

Resolved numeric(const std::string& address, int port) {
  Resolved resolved = resolve(address, port, AI_NUMERICHOST);
  errno = EINVAL;
  if (!resolved) fail("use the address " + address);
  return resolved;
}

struct Endpoint {
  std::string address;
  int port;
};

std::optional<Endpoint> endpoint_of(const sockaddr* address) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  const socklen_t size = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  if (::getnameinfo(address, size, host.data(), host.size(), port.data(), port.size(),
                    NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
    return std::nullopt;
  }
  return Endpoint{host.data(), std::stoi(port.data())};
}

std::optional<std::string> text_of(const sockaddr* address) {
  const auto endpoint = endpoint_of(address);
  return endpoint ? std::optional(endpoint->address) : std::nullopt;
}

Endpoint own_end(const Fd& socket) {
  sockaddr_storage storage{};
  auto* const address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  const auto endpoint =
      ::getsockname(socket.get(), address, &size) == 0 ? endpoint_of(address) : std::nullopt;
  if (!endpoint) fail("read a socket's address");
  return *endpoint;
}

Fd open_stream(const addrinfo& address) {
  return Fd::checked(::socket(address.ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0),
                     "open a TCP socket (see ulimit -n)");
}

tcp_info info_of(const Fd& socket) {
  tcp_info info{};
  socklen_t size = sizeof info;
  ::getsockopt(socket.get(), IPPROTO_TCP, TCP_INFO, &info, &size);
  return info;
}

void set_option(const Fd& socket, int level, int name, long value) {
  const int number = static_cast<int>(value);
  ::setsockopt(socket.get(), level, name, &number, sizeof number);
}

}  // namespace

std::optional<std::string> address_of_name(const std::string& name) {
  const Resolved resolved = resolve(name, 0);
  return resolved ? text_of(resolved->ai_addr) : std::nullopt;
}

std::optional<std::string> address_towards(const std::string& host) {
  const Resolved resolved = resolve(host, 1);
  for (const addrinfo* each = resolved.get(); each != nullptr; each = each->ai_next) {
    // Connecting a datagram socket only looks up the route; nothing is sent.
    const Fd probe(::socket(each->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    if (::connect(probe.get(), each->ai_addr, each->ai_addrlen) == 0) return own_end(probe).address;
  }
  return std::nullopt;
}

std::optional<std::string> address_of_interface(const std::string& name) {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) return std::nullopt;
  const std::unique_ptr<ifaddrs, decltype(&::freeifaddrs)> owner(first, ::freeifaddrs);
  for (const sa_family_t family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
      if (each->ifa_addr == nullptr || each->ifa_addr->sa_family != family) continue;
      const bool outward = (each->ifa_flags & (IFF_RUNNING | IFF_LOOPBACK)) == IFF_RUNNING;
      if (name.empty() ? outward : name == each->ifa_name) return text_of(each->ifa_addr);
    }
  }
  return std::nullopt;
}

bool is_loopback(const std::string& address) {
  return address.starts_with("127.") || address == "::1";
}

bool accepts_connections(const std::string& host, int port) {
  const Resolved resolved = resolve(host, port);
  for (const addrinfo* each = resolved.get(); each != nullptr; each = each->ai_next) {
    const Fd socket(::socket(each->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    const timeval limit{.tv_sec = 5, .tv_usec = 0};
    ::setsockopt(socket.get(), SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
    if (::connect(socket.get(), each->ai_addr, each->ai_addrlen) == 0) return true;
  }
  return false;
}

Fd listen_on(const std::string& address) {
  const Resolved resolved = numeric(address, 0);
  Fd socket = open_stream(*resolved);
  if (::bind(socket.get(), resolved->ai_addr, resolved->ai_addrlen) != 0 ||
      ::listen(socket.get(), SOMAXCONN) != 0) {
    fail("listen on " + address + " (see INSTEP_ADDRESS)");
  }
  return socket;
}

int port_of(const Fd& listener) { return own_end(listener).port; }

Fd accept_from(const Fd& listener) {
  Fd socket(::accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (!socket && (errno == EMFILE || errno == ENFILE)) fail("accept a rank (see ulimit -n)");
  return socket;
}

Fd connect_to(const std::string& address, int port) {
  const Resolved resolved = numeric(address, port);
  Fd socket = open_stream(*resolved);
  [[maybe_unused]] const int begun =
      ::connect(socket.get(), resolved->ai_addr, resolved->ai_addrlen);
  return socket;
}

Dialling state_of_dialling(const Fd& socket) {
  const int state = info_of(socket).tcpi_state;
  if (state == TCP_SYN_SENT) return Dialling::pending;
  if (state != TCP_CLOSE) return Dialling::open;
  int error = 0;
  socklen_t size = sizeof error;
  ::getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &size);
  const bool refused = error == ECONNREFUSED || error == ECONNRESET || error == EPIPE;
  return refused ? Dialling::refused : Dialling::failed;
}

std::size_t write_some(const Fd& socket, std::string_view bytes) {
  const ssize_t written = ::send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  return static_cast<std::size_t>(std::max<ssize_t>(written, 0));
}

bool read_some(const Fd& socket, std::string& received, std::size_t most) {
  const std::size_t before = received.size();
  received.resize(before + most);
  const ssize_t got = ::recv(socket.get(), received.data() + before, most, 0);
  const bool open = got > 0 || (got < 0 && (errno == EAGAIN || errno == EINTR));
  received.resize(before + static_cast<std::size_t>(std::max<ssize_t>(got, 0)));
  return open;
}

void keep_in_touch(const Fd& socket, std::chrono::seconds interval) {
  constexpr long most_probes = 127;  // The kernel's limits; the caller decides when to give up.
  const long seconds = std::clamp<long>(interval.count(), 1, 32767);
  set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, seconds);
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, seconds);
  set_option(socket, IPPROTO_TCP, TCP_KEEPCNT, most_probes);
}

std::chrono::milliseconds silence_of(const Fd& socket) {
  const tcp_info info = info_of(socket);
  return std::chrono::milliseconds(std::min(info.tcpi_last_ack_recv, info.tcpi_last_data_recv));
}

std::size_t undelivered_bytes(const Fd& socket) {
  int bytes = 0;
  ::ioctl(socket.get(), TIOCOUTQ, &bytes);
  return static_cast<std::size_t>(bytes);
}

bool is_retransmitting(const Fd& socket) { return info_of(socket).tcpi_retransmits > 0; }

}  // namespace instep::os
