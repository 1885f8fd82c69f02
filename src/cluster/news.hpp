// What ranks pass on to their neighbours. See Relay.
#pragma once

#include "call/engine.hpp"
#include "monitor/remote.hpp"

namespace instep::detail {

/// The call of one sequence that a host's ranks have made alike.
struct HostCall {
  CallNumber call = 0;
  std::uint64_t fingerprint = 0;

  static auto fields(auto& self) { return std::tie(self.call, self.fingerprint); }
};

/// A rank's answer to an inquiry, which also passes that inquiry on.
struct RankStatus {
  int rank = 0;
  std::uint64_t inquiry = 0;
  Progress progress = {};
  Report report = {};
  std::vector<HostCall> calls = {};  ///< Of a leader.

  static auto fields(auto& self) {
    return std::tie(self.rank, self.inquiry, self.progress, self.report, self.calls);
  }
};

struct Described {
  int rank = 0;
  MismatchedCall mismatched;

  static auto fields(auto& self) { return std::tie(self.rank, self.mismatched); }
};

struct DepartureNews {
  /// Each replaces those before it.
  enum class Kind : std::uint8_t {
    vanished,  ///< It was found gone, by a rank to which it owed no goodbye.
    died,
    left,
  };

  int rank = 0;
  Kind kind = Kind::vanished;
  std::string how;
  // Of one that has left:
  std::vector<CallNumber> ended = {};  ///< Its last finished call in each sequence.
  Ranks addressees = {};               ///< These get its goodbye from itself, after all else.

  static auto fields(auto& self) {
    return std::tie(self.rank, self.kind, self.how, self.ended, self.addressees);
  }
};

/// In the order in which it is taken: a rank's going must not hide the failure that made it go.
struct News {
  std::vector<Failure> failures;
  std::vector<Described> described;
  std::vector<DepartureNews> departures;
  std::vector<RankStatus> answers;

  [[nodiscard]] bool empty() const {
    return failures.empty() && described.empty() && departures.empty() && answers.empty();
  }

  static auto fields(auto& self) {
    return std::tie(self.failures, self.described, self.departures, self.answers);
  }
};

}  // namespace instep::detail
