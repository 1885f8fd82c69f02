// Stands in for Gloo, which needs torch, and stalls or fails where a test asks it to.
#pragma once

#include <cstdint>
#include <memory>

#include "instep/detail/network.hpp"

namespace instep::test {

/// As with Gloo, it uses a transfer's memory until all leaders have started that and its data has
/// landed, and a transfer that one of them never starts never ends. It borrows
/// from its second transfer on. Safe on any thread.
class MemoryNetwork {
 public:
  enum class Stage : std::uint8_t { start, finish };

  /// What an injected failure says.
  static constexpr const char* failure_text = "the cable is broken";

  MemoryNetwork();
  MemoryNetwork(const MemoryNetwork&) = delete;
  MemoryNetwork& operator=(const MemoryNetwork&) = delete;
  /// Fails the transfers that are still open.
  ~MemoryNetwork();

  /// Makes a host's end of a new network. Both may outlive this object.
  [[nodiscard]] std::function<std::shared_ptr<detail::Network>(int)> opener() const;
  /// The ends that have been opened, and those of them that are not yet closed.
  [[nodiscard]] int opened() const;
  [[nodiscard]] int still_open() const;

  /// Holds each network's transfers back until release(), from the `nth` on, counted from 0.
  void stall(int nth);
  /// That transfer fails on one host, and the others are not told.
  void fail(int nth, int host, Stage stage);

  /// Returns once a transfer has failed, or is held back although all have started it.
  void await_fault();
  /// Ends the stall. Returns the number of transfers that have landed because of it.
  int release();

 private:
  class End;
  struct State;

  std::shared_ptr<State> state_;
};

}  // namespace instep::test
