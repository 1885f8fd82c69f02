// Frees the threads that wait in a backend after a failure, or else ends the process.
#pragma once

#include <future>

#include "call/settings.hpp"
#include "diagnosis/failure.hpp"
#include "instep/detail/guard.hpp"

namespace instep::detail {

/// Its threads own all that they use, since any step may block for good in the backend.
class Release {
 public:
  Release(const Failure& cause, std::vector<std::shared_ptr<Tracker>> in_flight,
          std::function<void()> abort_backends, Seconds grace);

  /// Returns once the backends have let go. Otherwise the process ends within the grace period.
  void await() const { released_.wait(); }

 private:
  std::shared_future<void> released_;
};

}  // namespace instep::detail
