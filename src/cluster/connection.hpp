// One TCP connection of the control channel: dialling, frames, and telling whether its host lives.
#pragma once

#include <deque>
#include <optional>
#include <string>

#include "call/settings.hpp"
#include "call/wire.hpp"
#include "instep/detail/function_ref.hpp"
#include "os/fd.hpp"

namespace instep::detail {

/// A process's control port. Only a caller that presents the token is admitted.
struct Endpoint {
  std::string address;
  int port = 0;
  std::uint64_t process_id = 0;  ///< The same for all addresses of one channel.
  std::string token = {};

  static auto fields(auto& self) {
    return std::tie(self.address, self.port, self.process_id, self.token);
  }
};

enum class Topic : std::uint8_t {
  hello,   ///< A connection's first frame. `from` is the caller's process id, and the body a token.
  end,     ///< Its last. One that ends otherwise has lost its process.
  closed,  ///< The only reply: `from` has no inbox any more.
  news,
  hop,
  add,
  added,
  packet,
  credit,
};

/// A rank of one group.
struct Addressee {
  std::uint64_t inbox = 0;
  int rank = 0;

  static auto fields(auto& self) { return std::tie(self.inbox, self.rank); }
};

struct Heading {
  Topic topic = Topic::hello;
  Addressee from = {};
  Addressee to = {};
  std::uint32_t bytes = 0;

  static auto fields(auto& self) { return std::tie(self.topic, self.from, self.to, self.bytes); }
};

/// Only the end that has dialled sends, so it alone decides when to close, and no race is left.
/// Nothing here waits or locks.
class Connection {
 public:
  /// Dials, again and again if there is no route, until the host has been silent for too long.
  Connection(Endpoint endpoint, Seconds host_timeout);
  Connection(os::Fd accepted, Seconds host_timeout);

  [[nodiscard]] const os::Fd& socket() const { return socket_; }
  [[nodiscard]] bool is_open() const { return is_open_; }
  [[nodiscard]] std::size_t unsent_bytes() const { return unsent_bytes_; }
  /// Whether the other host's kernel has all that was sent.
  [[nodiscard]] bool is_delivered() const;
  /// Whether, at the last check, something had been waiting a while for the network.
  [[nodiscard]] bool is_lagging() const { return is_lagging_; }
  /// How its process went, as the rest of a sentence.
  [[nodiscard]] const std::optional<std::string>& loss() const { return loss_; }

  void send(Heading heading, std::string_view body, std::string_view tail = {});
  /// Does what has become possible of dialling and writing.
  void advance();
  /// Passes on the whole frames that have come. `take` returns false for one that makes no sense.
  /// Returns false once the connection is over. Safe beside the other calls.
  bool read(FunctionRef<std::size_t()> longest_body,
            FunctionRef<bool(const Heading&, std::string_view)> take);
  void note_end();
  /// Call it often, to notice a silent host.
  void check();

 private:
  [[nodiscard]] os::Fd dial();

  bool is_host_heard();

  std::optional<Endpoint> endpoint_;
  Seconds host_timeout_;
  std::string dial_error_;
  os::Fd socket_;
  bool is_open_ = false;
  Instant made_ = Instant::clock::now();
  Instant dialled_ = made_;
  Instant delivered_ = made_;
  bool is_lagging_ = false;
  os::Fd probe_;
  Instant probed_;
  Instant asks_since_ = Instant::max();
  std::deque<std::string> unsent_;
  std::size_t written_ = 0;  // Of the first.
  std::size_t unsent_bytes_ = 0;
  std::string received_;
  std::optional<std::string> loss_;
};

}  // namespace instep::detail
