// How the guard learns that a call has finished: on a device, or in a backend like Gloo.
#pragma once

#include <c10/core/Event.h>

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "instep/detail/guard.hpp"

namespace instep::adapter {

using WorkHandle = c10::intrusive_ptr<c10d::Work>;
using c10::ivalue::Future;

inline c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

/// What the trackers of all devices share. It is never destroyed, as a driver may go before it.
class Devices {
 public:
  static Devices& instance();

  /// While a graph is being captured, no event may be recorded or queried, on any thread.
  void set_capturing(bool capturing);
  /// Relaxed: the capturing thread sets it, and hands autograd's threads their work after that.
  [[nodiscard]] bool is_capturing() const { return capturing_.load(std::memory_order_relaxed); }
  /// Runs `query` unless a graph is being captured.
  bool ask(c10::Device device, detail::FunctionRef<bool()> query);

  c10::Event take_event(c10::Device device);
  void give_back(c10::Event event);

  /// Dropping a work's tensors may take the GIL, for which the watcher must never wait. So it
  /// leaves that to the next call.
  void drop_later(WorkHandle work);
  void drop_now();

 private:
  std::mutex query_mutex_;
  std::atomic<bool> capturing_{false};

  std::mutex mutex_;
  std::unordered_map<c10::Device, std::vector<c10::Event>> events_;
  std::vector<WorkHandle> to_drop_;
  std::atomic<bool> has_work_to_drop_{false};  // Relaxed: it only says whether to take the lock.
};

/// Unfinished until it is told what to follow.
class DeviceTracker final : public detail::Tracker {
 public:
  explicit DeviceTracker(c10::Device device) : device_(device) {}
  DeviceTracker(const DeviceTracker&) = delete;
  DeviceTracker& operator=(const DeviceTracker&) = delete;
  ~DeviceTracker() override;

  [[nodiscard]] c10::Device device() const { return device_; }

  void follow(WorkHandle work);
  /// `stream` waits for the call. An event there replaces the work, which would keep its tensors
  /// from being reused for as long as the device lags.
  void follow(const c10::Stream& stream);
  /// For a call that the backend launches later, out of sight.
  void follow_agreement(const detail::Guard::Ticket& call);
  void end() { done_.store(true, std::memory_order_relaxed); }

  bool finished() override { return done_.load(std::memory_order_relaxed); }
  bool poll() override;
  void cancel(const std::exception_ptr& error) override;

 private:
  const c10::Device device_;
  std::atomic<bool> done_{false};  // Relaxed: it guards no data.
  std::mutex mutex_;
  WorkHandle work_;
  std::optional<c10::Event> event_;
  std::weak_ptr<detail::PendingCall> unseen_;
};

/// Gloo cannot be aborted, so its callers wait on this instead, where a failure can reach them.
class HostTracker final : public detail::Tracker {
 public:
  /// Marks a thread as inside the backend, from which only `work`'s abort() may free it.
  class Inside {
   public:
    explicit Inside(HostTracker& tracker, WorkHandle work = {});
    Inside(const Inside&) = delete;
    Inside& operator=(const Inside&) = delete;
    ~Inside();

   private:
    HostTracker& tracker_;
  };

  /// The first outcome counts. `verdict` is the guard's error; without one, `inner` has the result,
  /// unless `value` replaces it.
  void settle(const std::exception_ptr& verdict, Future* inner = nullptr,
              std::optional<c10::IValue> value = std::nullopt);
  void end() { settle(nullptr); }
  /// Acquire pairs with settle(), for the verdict and for the call's output.
  [[nodiscard]] bool is_settled() const { return settled_.load(std::memory_order_acquire); }
  [[nodiscard]] std::exception_ptr verdict() const { return is_settled() ? verdict_ : nullptr; }
  /// A future that follows `inner`, unless a verdict comes first.
  c10::intrusive_ptr<Future> future_for(const c10::intrusive_ptr<Future>& inner);

  bool finished() override;
  void cancel(const std::exception_ptr& error) override;

 private:
  std::atomic<bool> settled_{false};
  std::exception_ptr verdict_;
  std::mutex mutex_;
  c10::intrusive_ptr<Future> future_;
  int inside_ = 0;
  WorkHandle awaited_;
};

}  // namespace instep::adapter
