#include "job.hpp"

#include <pthread.h>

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

}  // namespace

std::shared_ptr<GuardedJob> GuardedJob::current() {
  const std::scoped_lock lock(current_job().mutex);
  return current_job().job;
}

void GuardedJob::start(Group job) {
  stop();
  auto started = std::make_shared<GuardedJob>(std::move(job));
  const std::scoped_lock lock(current_job().mutex);
  current_job().job = std::move(started);
}

void GuardedJob::stop() {
  std::unique_lock lock(current_job().mutex);
  const auto job = std::move(current_job().job);
  lock.unlock();
  if (job) job->guard().close();
  Devices::instance().drop_now();
}

GuardedJob::GuardedJob(Group job)
    : guard_(detail::Guard::start(std::move(job), [this] { abort_backends(); })) {}

void GuardedJob::add_group(const ProcessGroup& group, std::string name,
                           std::vector<int> job_ranks) {
  const auto ranks = static_cast<int>(job_ranks.size());
  const std::scoped_lock lock(mutex_);
  std::erase_if(groups_, [](const auto& entry) { return entry.second.group.expired(); });
  if (groups_.contains(group.get())) return;
  groups_.emplace(group.get(),
                  Known{.group = c10::weak_intrusive_ptr<c10d::ProcessGroup>(group),
                        .guarded = guard_->add_group(std::move(name), std::move(job_ranks)),
                        .ranks = ranks});
}

GuardedJob::DeviceBackend GuardedJob::backend_of(c10d::ProcessGroup& group,
                                                 c10::DeviceType device) {
  const auto backend = group.getBackend(device);
  const bool serves_cpu =
      std::ranges::count(group.getDeviceTypes(), at::kCPU, &c10::Device::type) > 0 &&
      group.getBackend(at::kCPU) == backend;
  return {.backend = c10::weak_intrusive_ptr<c10d::Backend>(backend),
          .is_own = dynamic_cast<Backend*>(backend.get()) != nullptr,
          .on_host = serves_cpu || backend->getBackendName() == "gloo"};
}

/// At each call, since the program may change it. A backend need not have either method.
void GuardedJob::DeviceBackend::read_timeout() {
  const auto alive = has_timeout ? backend.lock() : nullptr;
  if (!alive) return;
  try {
    const auto options = alive->getBackendOptions();
    if (!options || options->timeout == backends_timeout) return;
    timeout = options->timeout;
    if (!on_host) alive->setTimeout(timeout + watchdog_margin);
    backends_timeout = alive->getBackendOptions()->timeout;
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
    entry = known.by_device.emplace(device, backend_of(group, device)).first;
  }
  DeviceBackend& device_backend = entry->second;
  if (device_backend.is_own) return std::nullopt;
  device_backend.read_timeout();
  const bool is_extended = !device_backend.on_host && device_backend.timeout != no_timeout;
  return Route{.group = known.guarded,
               .ranks = known.ranks,
               .on_host = device_backend.on_host,
               .is_first = is_collective && !std::exchange(device_backend.has_connected, true),
               .timeout = device_backend.timeout + (is_extended ? extension_ : Timeout()),
               .batch = device_backend.on_host ? nullptr : known.batch};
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
  std::unique_lock lock(mutex_);
  for (const auto& [address, known] : groups_) {
    for (const auto& [device, device_backend] : known.by_device) {
      // Never destroyed, since Gloo's destructor would wait for the call that cannot finish.
      if (!device_backend.is_own) backends.insert(device_backend.backend.lock().release());
    }
  }
  lock.unlock();
  backends.erase(nullptr);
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
