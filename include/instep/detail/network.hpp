// The engine that carries data between hosts. instep has none of its own; torch's Gloo is one.
#pragma once

#include <cstddef>
#include <functional>
#include <span>

namespace instep::detail {

/// Transfers of one pair of ranks and one lane match in the order in which they start.
class Network {
 public:
  /// Blocks until the transfer has ended, possibly for ever, and throws if it failed.
  using Finish = std::function<void()>;

  Network() = default;
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;
  virtual ~Network() = default;

  virtual Finish start_send(std::span<std::byte> data, int peer, int lane) = 0;
  virtual Finish start_receive(std::span<std::byte> data, int peer, int lane) = 0;
};

}  // namespace instep::detail
