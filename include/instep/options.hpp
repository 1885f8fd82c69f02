// Options of a group and of a single call.
#pragma once

#include <chrono>
#include <optional>
#include <source_location>
#include <string>
#include <utility>

namespace instep {

using Timeout = std::chrono::milliseconds;
/// The default: a living rank is awaited for as long as it takes.
inline constexpr Timeout no_timeout = Timeout::max();
/// As a receive's source, takes a message from any rank.
inline constexpr int any_source = -1;

/// The argument of Group::from_environment().
struct GroupOptions {
  std::string name = "default";  ///< Shown in errors.
  Timeout timeout = no_timeout;  ///< Bounds every wait of a call that has no timeout of its own.
};

/// The last argument of every call. By default it holds only the caller's file and line, for
/// errors.
struct CallOptions {
  std::source_location where;
  std::optional<Timeout> timeout;
  std::string label;  ///< Names the call in errors. Ranks must agree on it.

  CallOptions(std::source_location caller = std::source_location::current()) : where(caller) {}

  /// `CallOptions().with_timeout(5s)` gives one call a timeout.
  [[nodiscard]] CallOptions with_timeout(Timeout limit) const {
    CallOptions changed = *this;
    changed.timeout = limit;
    return changed;
  }

  /// `CallOptions().with_label("epoch end")` gives one call a name, on which ranks must agree.
  [[nodiscard]] CallOptions with_label(std::string text) const {
    CallOptions changed = *this;
    changed.label = std::move(text);
    return changed;
  }
};

}  // namespace instep
