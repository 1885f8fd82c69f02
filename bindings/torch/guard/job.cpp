#include "job.hpp"

#include <pthread.h>

#include <future>
#include <set>
#include <thread>

namespace instep::adapter {
namespace {

/// torch's watchdog names nobody, and ends the process. So it gets to act only this much later.
constexpr std::chrono::seconds watchdog_margin{30};

struct CurrentJob {
  std::mutex mutex;
  std::shared_ptr<GuardedJob> job;
};

/// Never destroyed. A forked child has none of the job's threads, and starts with an empty one.
CurrentJob& current_job() {
  static CurrentJob* holder = [] {
    ::pthread_atfork(nullptr, nullptr, [] { holder = new CurrentJob; });
    return new CurrentJob;
  }();
  return *holder;
}

/// An abort would leave nothing of it. The thread may be left behind, as it needs the GIL and the
/// driver, which a stuck thread may hold.
void dump_flight_recorder() {
  std::promise<void> dumped;
  const std::future<void> done = dumped.get_future();
  std::thread([dumped = std::move(dumped)]() mutable {
    try {
      torch::jit::Stack none;
      c10::Dispatcher::singleton().findSchemaOrThrow("instep_guard::dump", "").callBoxed(none);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the abort matters more.
    }
    dumped.set_value();
  }).detach();
  done.wait_for(std::chrono::seconds(2));
}

}  // namespace

std::shared_ptr<GuardedJob> GuardedJob::current() {
  const std::scoped_lock lock(current_job().mutex);
  return current_job().job;
}

void GuardedJob::start(Group job, bool all_backends) {
  stop();
  auto started = std::make_shared<GuardedJob>(std::move(job), all_backends);
  const std::scoped_lock lock(current_job().mutex);
  current_job().job = std::move(started);
}

void GuardedJob::stop() {
  std::unique_lock lock(current_job().mutex);
  const auto job = current_job().job;
  lock.unlock();
  if (!job) return;
  job->guard().close();  // The callbacks of the calls that it awaits are still guarded.
  lock.lock();
  current_job().job = nullptr;
  lock.unlock();
  std::unique_lock own_lock(job->mutex_);
  const auto groups = std::exchange(job->groups_, {});  // A work may keep the job itself alive.
  own_lock.unlock();
  Devices::instance().drop_now();
}

GuardedJob::GuardedJob(Group job, bool all_backends)
    : all_backends_(all_backends),
      guard_(detail::Guard::start(std::move(job), [this] { abort_backends(); })) {}

void GuardedJob::add_group(const ProcessGroup& group, std::string name, std::vector<int> job_ranks,
                           bool sets_batches_apart) {
  const std::scoped_lock lock(mutex_);
  if (groups_.contains(group.get())) return;
  groups_.emplace(group.get(),
                  Known{.group = group,
                        .guarded = guard_->add_group(std::move(name), std::move(job_ranks)),
                        .sets_batches_apart = sets_batches_apart});
}

void GuardedJob::remove_group(const ProcessGroup& group) {
  std::unique_lock lock(mutex_);
  const auto removed = groups_.extract(group.get());
  lock.unlock();
}

GuardedJob::DeviceBackend GuardedJob::backend_of(Known& known, c10::DeviceType device) {
  c10d::ProcessGroup& group = *known.group;
  const auto backend = group.getBackend(device);
  for (const auto& [other, same] : known.by_device) {
    if (same.backend == backend) return same;  // Gloo has one order for all devices.
  }
  const bool serves_cpu =
      std::ranges::count(group.getDeviceTypes(), at::kCPU, &c10::Device::type) > 0 &&
      group.getBackend(at::kCPU) == backend;
  const bool is_gloo = backend->getBackendName() == "gloo";
  const bool is_own = dynamic_cast<Backend*>(backend.get()) != nullptr;
  return {.backend = backend,
          .is_guarded = !is_own && (is_gloo || all_backends_),
          .on_host = serves_cpu || is_gloo,
          .turns = &turns_.emplace_back()};
}

/// At each call, since the program may change it. A backend need not have either method.
void GuardedJob::DeviceBackend::read_timeout() {
  if (!has_timeout) return;
  try {
    const auto options = backend->getBackendOptions();
    if (!options || options->timeout == backends_timeout) return;
    timeout = options->timeout;
    if (!on_host) backend->setTimeout(timeout + watchdog_margin);
    backends_timeout = backend->getBackendOptions()->timeout;
  } catch (const c10::Error&) {
    has_timeout = false;
  }
}

std::optional<Route> GuardedJob::route(c10d::ProcessGroup& group, c10::DeviceType device,
                                       bool is_collective) {
  const std::scoped_lock lock(mutex_);
  const auto found = groups_.find(&group);
  if (found == groups_.end()) return std::nullopt;
  Known& known = found->second;
  auto entry = known.by_device.find(device);
  if (entry == known.by_device.end()) {
    entry = known.by_device.emplace(device, backend_of(known, device)).first;
  }
  DeviceBackend& device_backend = entry->second;
  if (!device_backend.is_guarded) return std::nullopt;
  device_backend.read_timeout();
  const bool is_extended = !device_backend.on_host && device_backend.timeout != no_timeout;
  return Route{.group = known.guarded,
               .ranks = group.getSize(),
               .rank = group.getRank(),
               .on_host = device_backend.on_host,
               .sets_batches_apart = known.sets_batches_apart,
               .is_first = is_collective && !std::exchange(device_backend.has_connected, true),
               .timeout = device_backend.timeout + (is_extended ? extension_ : Timeout()),
               .batch = device_backend.on_host ? nullptr : known.batch,
               .turns = device_backend.turns};
}

void GuardedJob::extend_timeouts(Timeout extension) {
  const std::scoped_lock lock(mutex_);
  extension_ += extension;
}

std::shared_ptr<Batch> GuardedJob::exchange_batch(const ProcessGroup& group,
                                                  std::shared_ptr<Batch> batch) {
  const std::scoped_lock lock(mutex_);
  const auto found = groups_.find(group.get());
  return found == groups_.end() ? nullptr : std::exchange(found->second.batch, std::move(batch));
}

void GuardedJob::abort_backends() {
  std::set<c10d::Backend*> backends;
  bool has_devices = false;
  std::unique_lock lock(mutex_);
  for (const auto& [address, known] : groups_) {
    for (const auto& [device, device_backend] : known.by_device) {
      if (!device_backend.is_guarded) continue;
      // Never destroyed, since Gloo's destructor would wait for the call that cannot finish.
      backends.insert(c10::intrusive_ptr(device_backend.backend).release());
      has_devices = has_devices || !device_backend.on_host;
    }
  }
  lock.unlock();
  if (has_devices) dump_flight_recorder();
  // All at once: an abort returns only when the device is idle, which takes the others' too.
  std::vector<std::jthread> threads;
  threads.reserve(backends.size());
  for (c10d::Backend* backend : backends) {
    threads.emplace_back([backend] {
      try {
        backend->abort();
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): its calls stay in flight.
      }
    });
  }
}

}  // namespace instep::adapter
