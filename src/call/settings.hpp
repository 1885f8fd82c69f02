// Every setting of the core. docs/run.md describes them for users.
#pragma once

#include <chrono>
#include <cstddef>
#include <optional>
#include <string>

namespace instep::detail {

using Instant = std::chrono::steady_clock::time_point;
using Seconds = std::chrono::duration<double>;

/// Ranks that differ in this refuse each other. Raise it with any change to what ranks exchange.
inline constexpr int protocol_version = 6;

struct Settings {
  std::string host;             ///< INSTEP_HOST: ranks with different values share no memory.
  std::string address;          ///< INSTEP_ADDRESS: where other hosts reach this one.
  std::string kernels;          ///< INSTEP_KERNELS: an instruction set; empty for the fastest.
  std::size_t chunk_bytes = 0;  ///< INSTEP_CHUNK_BYTES: overrides the tuned sizes; 0 leaves them.
  Seconds report_after{60};     ///< INSTEP_REPORT_AFTER: when a long wait is first reported.
  Seconds deadlock_grace{600};  ///< INSTEP_DEADLOCK_GRACE: for cycles that a thread might break.
  Seconds host_timeout{30};     ///< INSTEP_HOST_TIMEOUT: by when a silent host counts as lost.
  Seconds abort_grace{10};      ///< INSTEP_ABORT_GRACE: for a guarded backend to let go.
  bool restartable = false;     ///< Whether torchrun may have run an earlier attempt of this job.

  /// Throws std::invalid_argument, naming the variable, for a value that makes no sense.
  static Settings from_environment();
};

/// An environment variable; an empty one counts as unset.
std::optional<std::string> variable(const char* name);

}  // namespace instep::detail
