#include "os/local_socket.hpp"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <cstring>

namespace instep::os {
namespace {

constexpr std::size_t most_fds = 4;
constexpr std::size_t largest_packet = 65536;

struct alignas(cmsghdr) Ancillary {
  std::array<char, CMSG_SPACE(most_fds * sizeof(int))> bytes{};
};

class Address {
 public:
  explicit Address(const std::string& name) {
    address_.sun_family = AF_UNIX;
    // A leading zero byte makes the name abstract: it vanishes with its socket.
    const std::size_t length = name.copy(&address_.sun_path[1], sizeof address_.sun_path - 1);
    size_ = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length);
  }
  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address_); }
  [[nodiscard]] socklen_t size() const { return size_; }

 private:
  sockaddr_un address_{};
  socklen_t size_;
};

Fd open_socket() {
  return Fd::checked(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0),
                     "open a Unix socket");
}

// Abstract sockets have no file permissions, so each end asks the kernel who the other is.
bool same_user(const Fd& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return ::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == ::geteuid();
}

}  // namespace

Fd listen_locally(const std::string& name) {
  Fd socket = open_socket();
  const Address address(name);
  if (::bind(socket.get(), address.get(), address.size()) != 0) {
    if (errno == EADDRINUSE) return {};
    fail("name a Unix socket");
  }
  if (::listen(socket.get(), SOMAXCONN) != 0) fail("listen on a Unix socket");
  return socket;
}

Fd accept_locally(const Fd& listener) {
  Fd socket(::accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (!socket && (errno == EMFILE || errno == ENFILE)) fail("accept a rank (see ulimit -n)");
  return socket && same_user(socket) ? std::move(socket) : Fd();
}

Fd connect_locally(const std::string& name) {
  Fd socket = open_socket();
  const Address address(name);
  if (::connect(socket.get(), address.get(), address.size()) != 0) return {};
  if (!same_user(socket)) {
    errno = EACCES;
    fail("join: another user holds this job's socket");
  }
  return socket;
}

std::optional<int> peer_process(int socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  const bool known = ::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0;
  return known && peer.pid > 0 ? std::optional(peer.pid) : std::nullopt;
}

bool send_packet(const Fd& socket, const std::string& bytes, std::span<const int> fds) {
  std::string body = bytes;
  iovec vector{.iov_base = body.data(), .iov_len = body.size()};
  Ancillary ancillary;
  msghdr message{};
  message.msg_iov = &vector;
  message.msg_iovlen = 1;
  if (!fds.empty()) {
    message.msg_control = ancillary.bytes.data();
    message.msg_controllen = CMSG_SPACE(fds.size_bytes());
    auto* const header = reinterpret_cast<cmsghdr*>(ancillary.bytes.data());
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(fds.size_bytes());
    std::memcpy(CMSG_DATA(header), fds.data(), fds.size_bytes());
  }
  if (::sendmsg(socket.get(), &message, MSG_NOSIGNAL) >= 0) return true;
  if (errno == EPIPE || errno == ECONNRESET) return true;
  // A user may have only RLIMIT_NOFILE descriptors in flight; receivers make room.
  if (errno == EAGAIN || errno == EINTR || errno == ETOOMANYREFS) return false;
  fail("write to a Unix socket");
}

std::optional<Packet> receive_packet(const Fd& socket) {
  if (!socket.readable()) return std::nullopt;
  Packet packet{.bytes = std::string(largest_packet, '\0'), .fds = {}};
  iovec vector{.iov_base = packet.bytes.data(), .iov_len = packet.bytes.size()};
  Ancillary ancillary;
  msghdr message{};
  message.msg_iov = &vector;
  message.msg_iovlen = 1;
  message.msg_control = ancillary.bytes.data();
  message.msg_controllen = ancillary.bytes.size();
  const ssize_t got = ::recvmsg(socket.get(), &message, MSG_CMSG_CLOEXEC);
  // A reset is reported once, ahead of any packets that are still queued.
  if (got < 0 && (errno == EAGAIN || errno == EINTR || errno == ECONNRESET)) return std::nullopt;
  if (got <= 0) return Packet{};
  packet.bytes.resize(static_cast<std::size_t>(got));
  if (const cmsghdr* header = CMSG_FIRSTHDR(&message)) {
    std::vector<int> numbers((header->cmsg_len - CMSG_LEN(0)) / sizeof(int));
    std::memcpy(numbers.data(), CMSG_DATA(header), numbers.size() * sizeof(int));
    for (const int number : numbers) packet.fds.emplace_back(number);
  }
  if ((message.msg_flags & MSG_CTRUNC) != 0) {
    errno = EMFILE;
    fail("receive a rank's descriptors (see ulimit -n)");
  }
  return packet;
}

}  // namespace instep::os
