// What the wait loop needs to know about the ranks that it waits for.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "call/engine.hpp"
#include "diagnosis/deadlock.hpp"

namespace instep::detail {

class ProcessState;

/// A group, or ranks that are about to form one.
class Members {
 public:
  Members(ProcessState& process_state, std::string name, Position me)
      : process_state_(&process_state), name_(std::move(name)), me_(me) {}
  Members(const Members&) = delete;
  Members& operator=(const Members&) = delete;
  virtual ~Members() = default;

  [[nodiscard]] ProcessState& process_state() const { return *process_state_; }
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] Position me() const { return me_; }

  [[nodiscard]] virtual std::uint64_t id() const = 0;
  [[nodiscard]] virtual Identity identity(int rank) const = 0;
  /// Fresh facts, for which it may wait a moment.
  virtual std::vector<PeerState> states(const Ranks& ranks) = 0;
  /// Adds the latest reports to `reports`, without waiting.
  virtual void collect(Reports& reports) = 0;
  /// Drops from the waits for this group's calls those ranks that are known to have come since.
  virtual void correct(Reports& /*reports*/) const {}
  /// Ends the group for all, and returns the cause to report: an earlier one wins.
  virtual Failure record(const Failure& failure) = 0;
  /// Tells the others that this rank has gone. `how` completes a sentence about it.
  virtual void leave(const std::string& how) = 0;

 private:
  ProcessState* process_state_;
  std::string name_;
  Position me_;
};

/// Records `failure`, and passes a deadlock on to this rank's other groups on the cycle.
Failure conclude(Members& members, const Failure& failure);

/// Ends the group because this rank gives up.
void abandon(Members& members, const std::string& how);

}  // namespace instep::detail
