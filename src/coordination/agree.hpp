// How a failure on one rank reaches all, and leaves the group usable.
#pragma once

#include <array>
#include <cstdint>
#include <exception>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "instep/detail/function_ref.hpp"
#include "instep/group.hpp"

namespace instep::detail {

/// How one rank's local work ended.
struct Outcome {
  /// An interruption, such as Ctrl-C, waits for nobody: it ends the group.
  enum class Kind : std::uint8_t { done, failed, interrupted };

  Kind kind = Kind::done;
  std::string reason = {};             ///< What the other ranks are told.
  std::exception_ptr error = nullptr;  ///< Null if the caller raises its error itself.
};

/// Thrown by a callback into another language, which words its own errors.
class CallbackError : public std::exception {
 public:
  explicit CallbackError(Outcome described) : outcome(std::move(described)) {}
  [[nodiscard]] const char* what() const noexcept override { return outcome.reason.c_str(); }

  Outcome outcome;
};

/// Local.
Outcome attempt(FunctionRef<void()> work);

/// Numbers that a rank tells all others. Their count is fixed, so that a rank that failed early
/// still makes the same call.
using Sizes = std::array<std::uint64_t, 2>;

/// One collective if all is well. Returns each rank's `sizes`.
///
/// If any rank failed, it throws its own error (or, without one, returns nothing) and the others a
/// RemoteError. Otherwise ranks whose `terms` differ end the group with a MismatchError.
std::vector<Sizes> agree(Group& group, const Outcome& outcome, std::string_view terms,
                         const Sizes& sizes, const CallOptions& options);

/// Runs `work`, and agrees on its outcome alone.
void agree_on(Group& group, FunctionRef<void()> work, const CallOptions& options);

/// An agreement that returns the ranks whose `text` is not rank 0's, for the caller to explain.
std::vector<int> differing(Group& group, const Outcome& outcome, std::string_view text,
                           const CallOptions& options);

/// `label` names the call, and `reason` is that of the first of `ranks`.
RemoteError remote_error(const std::string& label, const std::vector<int>& ranks,
                         const std::string& reason);

/// `options`, labelled "`name`()" unless the caller has chosen a label.
CallOptions named(const CallOptions& options, const std::string& name);

}  // namespace instep::detail
