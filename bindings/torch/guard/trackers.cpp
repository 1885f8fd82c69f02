#include "trackers.hpp"

#include <c10/core/DeviceGuard.h>

namespace instep::adapter {

Devices& Devices::instance() {
  static auto* const devices = new Devices;
  return *devices;
}

void Devices::set_capturing(bool capturing) {
  const std::scoped_lock lock(query_mutex_);
  capturing_.store(capturing, std::memory_order_relaxed);
}

bool Devices::ask(c10::Device device, detail::FunctionRef<bool()> query) {
  const std::scoped_lock lock(query_mutex_);
  if (is_capturing()) return false;
  try {
    const c10::DeviceGuard selected(device);  // Or CUDA would open a context on the first GPU.
    return query();
  } catch (const std::exception&) {
    return true;  // The device is broken, and the program's next use of it says so.
  }
}

c10::Event Devices::take_event(c10::Device device) {
  const std::scoped_lock lock(mutex_);
  std::vector<c10::Event>& spare = events_[device];
  if (spare.empty()) return {device.type()};
  c10::Event event = std::move(spare.back());
  spare.pop_back();
  return event;
}

void Devices::give_back(c10::Event event) {
  const std::scoped_lock lock(mutex_);
  events_[event.device()].push_back(std::move(event));
}

void Devices::drop_later(WorkHandle work) {
  const std::scoped_lock lock(mutex_);
  to_drop_.push_back(std::move(work));
  has_work_to_drop_.store(true, std::memory_order_relaxed);
}

void Devices::drop_now() {
  if (!has_work_to_drop_.load(std::memory_order_relaxed)) return;
  std::vector<WorkHandle> dropped;
  const std::scoped_lock lock(mutex_);  // Released before they are.
  has_work_to_drop_.store(false, std::memory_order_relaxed);
  dropped.swap(to_drop_);
}

DeviceTracker::~DeviceTracker() {
  if (work_) Devices::instance().drop_later(std::move(work_));
  if (event_) Devices::instance().give_back(std::move(*event_));
}

void DeviceTracker::follow(WorkHandle work) {
  const std::scoped_lock lock(mutex_);
  work_ = std::move(work);
}

void DeviceTracker::follow(const c10::Stream& stream) {
  WorkHandle replaced;
  const std::scoped_lock lock(mutex_);
  if (event_) return;
  c10::Event event = Devices::instance().take_event(stream.device());
  event.record(stream);
  event_ = std::move(event);
  replaced.swap(work_);
}

void DeviceTracker::follow_agreement(const detail::Guard::Ticket& call) {
  const std::scoped_lock lock(mutex_);
  unseen_ = call;
}

bool DeviceTracker::poll() {
  if (finished()) return true;
  const std::scoped_lock lock(mutex_);
  const auto unseen = unseen_.lock();
  const auto query = [&] { return event_ ? event_->query() : work_->isCompleted(); };
  if (event_ || work_ ? Devices::instance().ask(device_, query)
                      : unseen && detail::Guard::is_agreed(unseen)) {
    end();
  }
  return finished();
}

void DeviceTracker::cancel(const std::exception_ptr& /*error*/) {
  const std::scoped_lock lock(mutex_);
  if (!unseen_.expired()) end();
}

HostTracker::Inside::Inside(HostTracker& tracker, WorkHandle work) : tracker_(tracker) {
  const std::scoped_lock lock(tracker_.mutex_);
  ++tracker_.inside_;
  tracker_.awaited_ = std::move(work);
}

HostTracker::Inside::~Inside() {
  const std::scoped_lock lock(tracker_.mutex_);
  if (--tracker_.inside_ == 0) tracker_.awaited_.reset();
}

void HostTracker::settle(const std::exception_ptr& verdict, Future* inner,
                         std::optional<c10::IValue> value) {
  std::unique_lock lock(mutex_);
  if (is_settled()) return;
  if (verdict) verdict_ = detail::runtime().translate(verdict);
  settled_.store(true, std::memory_order_release);
  const auto future = std::move(future_);
  lock.unlock();
  if (!future) return;
  if (verdict || inner->hasError()) {
    future->setError(verdict ? verdict_ : inner->exception_ptr());
  } else {
    future->markCompleted(value ? *value : inner->value(), inner->storages());
  }
}

c10::intrusive_ptr<Future> HostTracker::future_for(const c10::intrusive_ptr<Future>& inner) {
  const std::scoped_lock lock(mutex_);
  if (is_settled() && !verdict_) return inner;
  if (future_) return future_;
  auto future = inner->createInstance(inner->elementType());
  if (verdict_) {
    future->setError(verdict_);
  } else {
    future_ = future;
  }
  return future;
}

bool HostTracker::finished() {
  const std::scoped_lock lock(mutex_);
  return is_settled() && inside_ == 0;
}

void HostTracker::cancel(const std::exception_ptr& error) {
  settle(error);
  const std::scoped_lock lock(mutex_);
  try {
    if (awaited_) awaited_->abort();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the grace period is for this.
  }
}

}  // namespace instep::adapter
