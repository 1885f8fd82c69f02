// Shared buffers for callers that ask for the same sizes again at every step.
#pragma once

#include <cstddef>
#include <memory>

namespace instep::detail {

/// A fresh shared buffer costs more page faults, here and in each peer, than its collective saves.
/// So a size that has been asked for again after its release is kept from then on. What lies idle
/// never exceeds twice the most that has been in use at once, and goes back with the pool and
/// its copies, which share it.
class SharedPool {
 public:
  SharedPool();

  /// Uninitialised, and ordinary memory if no shared memory can be had. It may outlive the pool.
  [[nodiscard]] std::shared_ptr<std::byte> take(std::size_t bytes) const;

 private:
  struct State;

  std::shared_ptr<State> state_;
};

}  // namespace instep::detail
