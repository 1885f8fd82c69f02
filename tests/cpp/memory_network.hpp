// Stands in for Gloo, which needs torch, and stalls or fails where a test asks it to.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>

#include "instep/detail/network.hpp"

namespace instep::test {

/// As with Gloo, the network uses a transfer's memory until both ends have started it and its data
/// has landed, and a transfer whose other end never comes never ends. Safe on any thread.
class MemoryNetwork {
 public:
  enum class Direction : std::uint8_t { send, receive };
  enum class Stage : std::uint8_t { start, finish };

  /// Picks among the transfers that start from now on. An empty field matches all.
  struct Filter {
    std::optional<int> rank = std::nullopt;
    std::optional<int> lane = std::nullopt;
    std::optional<Direction> direction = std::nullopt;
    std::optional<int> nth = std::nullopt;  ///< Counts from 0 among those that match the rest.
  };

  /// What an injected failure throws.
  static constexpr const char* failure_text = "the cable is broken";

  MemoryNetwork();
  MemoryNetwork(const MemoryNetwork&) = delete;
  MemoryNetwork& operator=(const MemoryNetwork&) = delete;
  /// Fails the transfers that are still open, so that no thread stays blocked in one.
  ~MemoryNetwork();

  /// One rank's side, which may outlive this object.
  [[nodiscard]] std::shared_ptr<detail::Network> endpoint(int rank) const;

  /// Holds each transfer back for `time`, or until release().
  void stall(const Filter& filter, std::chrono::milliseconds time = std::chrono::hours(1));
  /// The other end is not told, and nothing more gets through on that lane in that direction.
  void fail(const Filter& filter, Stage stage);

  /// Returns once a transfer has failed, or is held back although both ends have started it.
  void await_fault();
  /// Ends all stalls. Returns the number of transfers that have landed because of it.
  int release();

 private:
  class Endpoint;
  struct State;

  std::shared_ptr<State> state_;
};

}  // namespace instep::test
