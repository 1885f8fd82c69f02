#include "cluster/channel.hpp"

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>

#include "diagnosis/words.hpp"
#include "os/tcp_socket.hpp"

namespace instep::detail {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds between_silence_checks{250};
constexpr std::chrono::milliseconds patience_at_close{2000};
constexpr std::size_t read_bytes = 8 * tuning::KiB;
constexpr std::size_t longest_body = 16 * tuning::MiB;

struct Heading {
  Topic topic = Topic::inquiry;
  std::uint32_t bytes = 0;

  static auto fields(auto& self) { return std::tie(self.topic, self.bytes); }
};

}  // namespace

Channel::Channel(std::map<int, Contact>& contacts, Seconds host_timeout)
    : silence_limit_(host_timeout - (3 * between_silence_checks)),  // Time to notice and to raise.
      wakeup_(os::Fd::checked(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "open an eventfd")) {
  for (auto& [rank, contact] : contacts) {
    os::keep_in_touch(contact.socket,
                      std::chrono::duration_cast<std::chrono::seconds>(host_timeout / 10));
    connections_.emplace(rank, Connection{std::move(contact.socket)});
  }
}

void Channel::start(Listener& listener) {
  thread_ = std::thread([this, &listener] { serve(listener); });
}

void Channel::stop() {
  if (!thread_.joinable()) return;
  {
    const std::scoped_lock lock(mutex_);
    stop_by_ = Clock::now() + patience_at_close;
  }
  wake();
  thread_.join();
}

void Channel::wake() { ::eventfd_write(wakeup_.get(), 1); }

void Channel::send(int rank, Topic topic, std::string_view body) {
  const std::scoped_lock lock(mutex_);
  Connection& connection = connections_.at(rank);
  if (!connection.socket) return;
  wire::put(connection.unsent, Heading{topic, static_cast<std::uint32_t>(body.size())});
  connection.unsent += body;
  // The reading side reports a broken connection, after what it still holds.
  if (!os::write_some(connection.socket, connection.unsent)) connection.unsent.clear();
  if (!connection.unsent.empty()) wake();
}

void Channel::send_to_all(Topic topic, std::string_view body) {
  for (const auto& [rank, connection] : connections_) send(rank, topic, body);
}

/// A peer closes its end on reading a goodbye, which proves that it has read everything.
bool Channel::is_finished() {
  const std::scoped_lock lock(mutex_);
  return stop_by_ &&
         (Clock::now() > *stop_by_ || std::ranges::none_of(connections_, [](const auto& entry) {
            return static_cast<bool>(entry.second.socket);
          }));
}

void Channel::serve(Listener& listener) {
  auto next_check = Clock::now();
  while (!is_finished()) {
    for (const int rank : poll(between_silence_checks)) {
      if (!read(rank, listener)) drop(rank, "has died: its connection closed", listener);
    }
    if (Clock::now() < next_check) continue;
    next_check = Clock::now() + between_silence_checks;
    for (const auto& [rank, connection] : connections_) {
      if (connection.socket) drop_if_lost(rank, listener);
    }
  }
}

void Channel::report_network_error(int rank, const std::string& error) {
  const std::scoped_lock lock(mutex_);
  auto& known = connections_.at(rank).network_error;
  if (!known) known = NetworkError{error};
}

void Channel::drop_if_lost(int rank, Listener& listener) {
  const Connection& connection = connections_.at(rank);
  std::unique_lock lock(mutex_);
  const std::optional<NetworkError> error = connection.network_error;
  lock.unlock();
  if (os::silence_of(connection.socket) > silence_limit_) {
    drop(rank,
         "is on a host that is down or cut off: it has been silent for " +
             duration_text(silence_limit_.count()) + " (INSTEP_HOST_TIMEOUT)",
         listener);
  } else if (error && error->stays_unexplained()) {
    const std::string how = "cannot be reached, since the network failed: " + error->text;
    send(rank, Topic::goodbye, how);
    drop(rank, how, listener);
  }
}

Ranks Channel::poll(std::chrono::milliseconds limit) {
  std::vector<pollfd> requests;
  {
    const std::scoped_lock lock(mutex_);
    for (auto& [rank, connection] : connections_) {
      if (!os::write_some(connection.socket, connection.unsent)) connection.unsent.clear();
      const auto events = static_cast<short>(POLLIN | (connection.unsent.empty() ? 0 : POLLOUT));
      requests.push_back({.fd = connection.socket.get(), .events = events, .revents = 0});
    }
  }
  requests.push_back({.fd = wakeup_.get(), .events = POLLIN, .revents = 0});
  ::poll(requests.data(), requests.size(), static_cast<int>(limit.count()));
  if (eventfd_t count = 0; requests.back().revents != 0) ::eventfd_read(wakeup_.get(), &count);
  Ranks with_news;
  for (auto request = requests.begin(); const auto& [rank, connection] : connections_) {
    if (((request++)->revents & ~POLLOUT) != 0) with_news.push_back(rank);
  }
  return with_news;
}

/// False once the connection is over.
bool Channel::read(int rank, Listener& listener) {
  Connection& connection = connections_.at(rank);
  if (!os::read_some(connection.socket, connection.received, read_bytes)) return false;
  std::string_view unread = connection.received;
  Heading heading;
  for (auto rest = unread; wire::take(rest, heading); rest = unread) {
    if (heading.bytes > longest_body) return false;
    if (rest.size() < heading.bytes) break;
    const std::string_view body = rest.substr(0, heading.bytes);
    if (heading.topic == Topic::goodbye) {
      drop(rank, std::string(body), listener);
      return true;
    }
    if (!listener.on_message(rank, heading.topic, body)) return false;
    unread = rest.substr(heading.bytes);
  }
  connection.received.erase(0, connection.received.size() - unread.size());
  return true;
}

void Channel::drop(int rank, const std::string& how, Listener& listener) {
  listener.on_loss(rank, how);
  const std::scoped_lock lock(mutex_);
  connections_.at(rank) = Connection{};
}

}  // namespace instep::detail
