// What moves a group's data: one host's shared memory, or many hosts composed from that.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "call/digest.hpp"
#include "call/link.hpp"
#include "instep/detail/function_ref.hpp"
#include "os/doorbell.hpp"

namespace instep::detail {

using Ready = FunctionRef<bool()>;
using Ranks = std::vector<int>;

/// How an engine waits. It never watches for failures itself.
class Waiter {
 public:
  /// Returns once `ready()`, or throws. `needed` lists the ranks whose loss ends the wait.
  virtual void wait(os::Doorbell& bell, Ready ready, FunctionRef<Ranks()> needed) = 0;
  /// The same for the work of another thread of this process, which may need the core.
  virtual void sleep(os::Doorbell& bell, Ready ready, FunctionRef<Ranks()> needed) {
    wait(bell, ready, needed);
  }

 protected:
  ~Waiter() = default;
};

/// Each rank owns this many counters, which any rank may change without the owner's help.
inline constexpr int counters_per_rank = 64;

class Engine {
 public:
  Engine() = default;
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  virtual ~Engine() = default;

  /// Runs a valid collective. Throws Disagreement before it writes any output.
  virtual void run(const Call& call, Waiter& waiter) = 0;

  virtual Link& link(int peer) = 0;

  /// Returns the counter's earlier value.
  virtual std::int64_t add(int owner, int counter, std::int64_t amount, Waiter& waiter) = 0;
};

}  // namespace instep::detail
