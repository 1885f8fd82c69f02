// What a group throws.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace instep {

/// The base of what a group throws. A bad argument is a std::invalid_argument instead, and leaves
/// the group usable.
class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& message, std::vector<int> ranks = {})
      : std::runtime_error(message), ranks_(std::make_shared<std::vector<int>>(std::move(ranks))) {}

  /// The ranks at fault.
  [[nodiscard]] const std::vector<int>& ranks() const { return *ranks_; }

 private:
  std::shared_ptr<const std::vector<int>> ranks_;  // Shared, so that copying cannot throw.
};

/// Ranks made calls that do not fit together.
class MismatchError : public Error {
 public:
  using Error::Error;
};

/// A rank died, or left while others still needed it.
class PeerLostError : public Error {
 public:
  using Error::Error;
};

/// Ranks wait for each other in a cycle.
class DeadlockError : public Error {
 public:
  using Error::Error;
};

/// Living ranks were later than the caller allowed.
class TimeoutError : public Error {
 public:
  using Error::Error;
};

/// The user's code failed on another rank. The group stays usable.
class RemoteError : public Error {
 public:
  using Error::Error;
};

}  // namespace instep
