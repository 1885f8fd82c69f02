// Runs a test's ranks as threads, which sanitizers can follow. CTest sets the time limit.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "bootstrap/join.hpp"
#include "instep/instep.hpp"

namespace instep::test {

class MemoryNetwork;

/// Each rank's pretend host.
using Placement = std::vector<int>;

/// Ranks dealt over `hosts` hosts in turn.
Placement dealt(int ranks, int hosts = 1);

/// For a rank that stands for a process of its own.
detail::JoinRequest request_for(detail::Position position, int host, const MemoryNetwork& network);

/// Runs `body` on every rank. An exception that escapes it fails the test.
void run_ranks(const Placement& placement, const std::function<void(Group&)>& body);
void run_ranks(const Placement& placement, const MemoryNetwork& network,
               const std::function<void(Group&)>& body);
inline void run_ranks(int ranks, const std::function<void(Group&)>& body) {
  run_ranks(dealt(ranks), body);
}

/// Sets an environment variable for as long as it lives. Make it while no ranks run.
class Setting {
 public:
  Setting(std::string name, const std::string& value);
  Setting(const Setting&) = delete;
  Setting& operator=(const Setting&) = delete;
  ~Setting();

 private:
  std::string name_;
  std::optional<std::string> earlier_;
};

/// The exception of type E that `action` throws. Anything else fails the test.
template <class E, class Action>
E thrown_by(Action action) {
  try {
    action();
  } catch (const E& error) {
    return error;
  }
  throw std::logic_error("nothing was thrown");
}

}  // namespace instep::test
