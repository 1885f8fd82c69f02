// Tells the core where in the program a future's callbacks were attached.
#pragma once

#include <ATen/core/ivalue.h>

#include <mutex>
#include <vector>

#include "instep/detail/access.hpp"

namespace instep::adapter {

/// torch does not tell a backend when a callback is attached, but it runs them in that order. So
/// each call that is queued leaves a mark among the callbacks of every pending future.
class PendingFutures {
  using Future = c10::ivalue::Future;

 public:
  explicit PendingFutures(Group group) : group_(std::move(group)) {}

  void add(const c10::intrusive_ptr<Future>& future) {
    const std::scoped_lock lock(mutex_);
    mark(*future, true);
    pending_.emplace_back(future);
  }

  void note_call() {
    // With more than these, the marks would take time quadratic in the calls.
    constexpr std::size_t most = 256;
    const std::scoped_lock lock(mutex_);
    for (auto& weak : std::exchange(pending_, {})) {
      const auto future = weak.lock();
      if (!future || future->completed()) continue;
      const bool stays = pending_.size() < most;
      mark(*future, stays);
      if (stays) pending_.push_back(std::move(weak));
    }
  }

 private:
  void mark(Future& future, bool known) const {
    future.addCallback([mark = detail::Access::order_mark(group_, known)](Future&) { mark(); },
                       false);
  }

  Group group_;
  std::mutex mutex_;
  std::vector<c10::weak_intrusive_ptr<Future>> pending_;
};

}  // namespace instep::adapter
