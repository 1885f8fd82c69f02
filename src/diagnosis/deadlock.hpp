// Finds cycles in who waits for whom.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "diagnosis/failure.hpp"
#include "diagnosis/report.hpp"

namespace instep::detail {

/// Reports by process. One without a report counts as running.
using Reports = std::map<std::uint64_t, Report>;

struct Deadlock {
  std::vector<Report> stuck;  ///< The cycle and whoever leads to it, by rank, with their waits.
  std::vector<int> cycle;     ///< The job ranks on the cycle itself.
  bool certain = false;       ///< False if a thread, or a buffer for messages, could still end it.
  bool of_streams = false;    ///< Whether it is the ranks' devices that wait.

  /// Reports are read one by one and may be stale, so a cycle counts only if every rank has since
  /// looked again and is still in the same wait.
  [[nodiscard]] bool has_waits_of(const Deadlock& earlier) const;
  [[nodiscard]] bool confirms(const Deadlock& earlier) const;

  [[nodiscard]] Failure explain() const;
};

/// The deadlock that keeps `process` waiting, if there is one.
std::optional<Deadlock> find_deadlock(Reports reports, std::uint64_t process);

/// The same for one stream of that process's device. A certain one needs no confirmation: the order
/// of a stream's calls never changes, so it follows from reports of any age.
std::optional<Deadlock> find_crossing(const Reports& reports, std::uint64_t process,
                                      std::uint64_t stream);

}  // namespace instep::detail
