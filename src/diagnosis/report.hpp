// What is known about a rank once somebody asks.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

namespace instep::detail {

enum class WaitMode : std::uint8_t {
  background,  ///< One of instep's threads waits, and the user's go on.
  presumed,    ///< The same, but the user's thread seems to be waiting for it.
  blocking,    ///< The user's thread waits.
};

struct Identity {
  std::uint64_t process = 0;  ///< Random, so that it means the same on every host; 0 if unknown.
  int job_rank = 0;

  static auto fields(auto& self) { return std::tie(self.process, self.job_rank); }
};

/// Where a peer has put a call on its device. Positions count up within a process.
struct StreamPlace {
  Identity peer;
  std::uint64_t stream = 0;
  std::uint64_t position = 0;
  bool sends_data = false;  ///< If so, this rank's call cannot end before the peer's has begun.

  static auto fields(auto& self) {
    return std::tie(self.peer, self.stream, self.position, self.sends_data);
  }
};

/// The call that holds up a stream of a device.
struct StreamHead {
  std::uint64_t stream = 0;  ///< 0 for a wait that is none of a stream.
  std::uint64_t position = 0;
  std::vector<StreamPlace> peers = {};

  static auto fields(auto& self) { return std::tie(self.stream, self.position, self.peers); }
};

struct WaitReport {
  std::uint64_t serial = 0;  ///< With `stage`, changes whenever the wait has moved on.
  std::uint64_t stage = 0;
  std::uint64_t beat = 0;  ///< Grows each time that the waiter has looked and is still waiting.
  WaitMode mode = WaitMode::blocking;
  bool any = false;  ///< Whether one of the awaited is enough.
  std::vector<Identity> awaited;
  std::uint64_t group = 0;
  std::string group_name;
  std::string call;
  std::string site;
  double seconds = 0;
  StreamHead head = {};

  static auto fields(auto& self) {
    return std::tie(self.serial, self.stage, self.beat, self.mode, self.any, self.awaited,
                    self.group, self.group_name, self.call, self.site, self.seconds, self.head);
  }
};

/// What a process says of itself.
struct Report {
  Identity identity;
  int pid = 0;
  std::uint64_t job = 0;
  int job_size = 0;
  bool has_free_thread = false;  ///< One that is not waiting, and might make a call.
  bool is_lagging = false;       ///< The network holds back what it has sent, which may end a wait.
  std::vector<WaitReport> waits;
  std::string last_call;
  std::string last_group;
  double seconds_since_call = 0;
  double seconds_awaited = 0;  ///< For how long, in all, others have waited for it.

  static auto fields(auto& self) {
    return std::tie(self.identity, self.pid, self.job, self.job_size, self.has_free_thread,
                    self.is_lagging, self.waits, self.last_call, self.last_group,
                    self.seconds_since_call, self.seconds_awaited);
  }
};

/// What one rank can tell of another.
struct PeerState {
  int rank = 0;
  int job_rank = 0;
  std::optional<Report> report = std::nullopt;
  bool stopped = false;
  bool silent = false;  ///< It is on another host, and did not answer.
};

/// How a rank went, as the rest of a sentence that starts with its name.
struct Departure {
  int rank = 0;
  int job_rank = 0;
  std::string how;
};

}  // namespace instep::detail
