// How a group_state learns about the ranks on other hosts.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "diagnosis/failure.hpp"
#include "diagnosis/mismatch.hpp"
#include "diagnosis/report.hpp"

namespace instep::detail {

/// An description and the number of the call that it is about.
struct MismatchedCall {
  std::uint64_t call = 0;
  CallDescription description;

  static auto fields(auto& self) { return std::tie(self.call, self.description); }
};

/// The latest that a rank on another host has said.
struct RemoteState {
  Identity identity;
  std::optional<std::string> departure;
  std::uint64_t asked = 0;
  std::optional<Report> report;
  bool answered = false;  ///< Whether it has answered the latest inquiry.
  std::optional<MismatchedCall> mismatched;
};

/// Safe on any thread, and never waits.
class Remote {
 public:
  [[nodiscard]] virtual RemoteState state(int rank) const = 0;
  [[nodiscard]] virtual std::optional<std::string> departure(int rank) const = 0;
  /// Asks every rank for its report.
  virtual void inquire() = 0;
  virtual void announce(const Failure& failure) = 0;
  virtual void announce(const MismatchedCall& mismatched) = 0;
  virtual void say_goodbye(const std::string& how) = 0;

 protected:
  ~Remote() = default;
};

}  // namespace instep::detail
