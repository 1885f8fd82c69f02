// Work that may block for good in another library, on a thread that can be left behind.
#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <memory>
#include <stop_token>
#include <thread>

#include "os/doorbell.hpp"

namespace instep::detail {

class Detached {
 public:
  /// `work` must own all that it uses. It is asked to stop when nobody waits for it any more.
  explicit Detached(std::function<void(const std::stop_token&)> work);
  Detached(const Detached&) = delete;
  Detached& operator=(const Detached&) = delete;
  /// Gives the work a moment to stop.
  ~Detached();

  [[nodiscard]] os::Doorbell& bell() const { return shared_->bell; }
  /// Acquire, for what the work wrote and for its error.
  [[nodiscard]] bool done() const { return shared_->done.load(std::memory_order_acquire); }
  /// Null until the work has thrown.
  [[nodiscard]] std::exception_ptr error() const { return done() ? shared_->error : nullptr; }

  /// For the work: sleeps for `time`, or until it is asked to stop. Returns whether to go on.
  static bool pause(const std::stop_token& stop, std::chrono::nanoseconds time);

 private:
  struct Shared {
    os::Doorbell bell;
    std::exception_ptr error;
    std::atomic<bool> done{false};
  };

  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
  std::jthread thread_;
};

}  // namespace instep::detail
