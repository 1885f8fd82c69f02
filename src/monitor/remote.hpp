// How a group learns about the ranks on other hosts.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "call/number.hpp"
#include "diagnosis/failure.hpp"
#include "diagnosis/mismatch.hpp"
#include "diagnosis/report.hpp"

namespace instep::detail {

/// A rank's description of its call, which asks the others in that call for theirs.
struct MismatchedCall {
  CallNumber call = 0;
  CallNumber crossed = 0;  ///< The call of the other sequence in which ranks wait instead, if any.
  CallDescription description;

  static auto fields(auto& self) { return std::tie(self.call, self.crossed, self.description); }
};

/// How far a rank has come.
struct Progress {
  CallNumber own = 0;
  CallNumber backend = 0;
  CallNumber own_on_main_thread = 0;
  CallNumber own_alone = 0;  ///< The same, if it waits in that and has no other thread.
  CallNumber suspended = 0;

  [[nodiscard]] bool has_reached(CallNumber call) const {
    const bool is_own = sequence_of(call) == index_of(Sequence::own);
    return place_of(is_own ? own : backend) >= place_of(call) && suspended != call;
  }

  static auto fields(auto& self) {
    return std::tie(self.own, self.backend, self.own_on_main_thread, self.own_alone,
                    self.suspended);
  }
};

/// What a rank on another host has said of itself.
struct RemoteState {
  std::optional<Report> report;
  bool answered = false;  ///< Whether it has answered this rank's latest urgent inquiry.
};

/// Safe on any thread. Only flush() waits.
class Remote {
 public:
  [[nodiscard]] virtual Identity identity(int rank) const = 0;
  [[nodiscard]] virtual RemoteState state(int rank) const = 0;
  [[nodiscard]] virtual Progress progress(int rank) const = 0;
  [[nodiscard]] virtual std::optional<MismatchedCall> mismatched(int rank) const = 0;
  [[nodiscard]] virtual std::optional<std::string> departure(int rank) const = 0;
  /// Asks every rank for its report. Unless it is `urgent`, anybody's recent inquiry will do.
  virtual void inquire(bool urgent) = 0;
  virtual void announce(const Failure& failure) = 0;
  virtual void announce(const MismatchedCall& mismatched) = 0;
  virtual void say_goodbye(const std::string& how) = 0;
  /// Returns once all that this rank has sent would arrive even if its process ended.
  virtual void flush() = 0;

 protected:
  ~Remote() = default;
};

}  // namespace instep::detail
