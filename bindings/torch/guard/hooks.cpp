// Where the guard enters torch: kernels on the dispatcher's BackendSelect key, which every call
// passes on its way to a backend, and operators for what only Python sees.
#include <c10/core/DispatchKeySet.h>
// The operators' headers use that one without including it.
#include <ATen/ops/_local_scalar_dense_ops.h>
#include <ATen/ops/copy_ops.h>
#include <ATen/ops/nonzero_ops.h>
#include <torch/library.h>

#include "../work.hpp"
#include "launch.hpp"

namespace instep::adapter {
namespace {

bool is_on_device(const at::Tensor& tensor) { return !tensor.is_cpu() && !tensor.is_meta(); }

/// Runs an operator that waits for the current stream of `tensor`'s device, or that only may.
template <class Action>
void guarded_read(const at::Tensor& tensor, bool surely_waits, Action action) {
  const auto job = is_launching() ? nullptr : GuardedJob::current();
  if (!job || Devices::instance().is_capturing()) return action();
  try {
    read_device(job->guard(), surely_waits ? current_stream(tensor.device()).hash() : 0, action);
  } catch (const Error&) {
    std::rethrow_exception(detail::runtime().translate_here(std::current_exception()));
  } catch (const detail::Interrupted&) {
    std::rethrow_exception(detail::runtime().translate_here(std::current_exception()));
  }
}

/// For `.item()`, and for nonzero(), whose result's size comes from the device.
template <class Op, class Result>
Result read_from(c10::DispatchKeySet keys, const at::Tensor& self) {
  if (!is_on_device(self)) return Op::redispatch(keys_below(keys), self);
  Result result;
  guarded_read(self, true, [&] { result = Op::redispatch(keys_below(keys), self); });
  return result;
}

/// A copy to a device waits for its stream too.
at::Tensor& copy(c10::DispatchKeySet keys, at::Tensor& self, const at::Tensor& source,
                 bool non_blocking) {
  const auto run = [&] {
    at::_ops::copy_::redispatch(keys_below(keys), self, source, non_blocking);
  };
  if (self.is_cpu() && is_on_device(source)) {
    // Even if it is asked not to, a copy to pageable memory blocks, and is read at once.
    guarded_read(source, !non_blocking, run);
  } else if (source.is_cpu() && is_on_device(self) && !non_blocking) {
    guarded_read(self, true, run);
  } else {
    run();
  }
  return self;
}

constexpr auto hook_key = c10::DispatchKey::BackendSelect;

/// These two are for good, since another thread may be inside a kernel at any time.
void hook_calls() {
  using torch::Library;
  static auto* const c10d = new Library(Library::IMPL, "c10d", hook_key, __FILE__, __LINE__);
  for (const Operator& op : c10d_operators()) {
    const auto known = c10::Dispatcher::singleton().findSchema({c10::str("c10d::", op.name), ""});
    if (!known) continue;
    c10d->impl(op.name, torch::CppFunction::makeFromBoxedFunctor(
                            std::make_unique<GuardedOperator>(Signature(op, known->schema()))));
  }
}

void hook_reads() {
  using torch::Library;
  static auto* const aten = new Library(Library::IMPL, "aten", hook_key, __FILE__, __LINE__);
  aten->impl("_local_scalar_dense",
             TORCH_FN((read_from<at::_ops::_local_scalar_dense, at::Scalar>)));
  aten->impl("nonzero", TORCH_FN((read_from<at::_ops::nonzero, at::Tensor>)));
  aten->impl("copy_", TORCH_FN(copy));
}

/// Runs `action(job)` if there is a job, and gives its errors their types.
template <class Action>
void with_job(Action action) {
  try {
    if (const auto job = GuardedJob::current()) action(job);
  } catch (...) {
    rethrow_typed();
  }
}

void start(std::int64_t group, bool all_backends) {
  static std::once_flag once;
  if (all_backends) std::call_once(once, hook_reads);
  GuardedJob::start(detail::Access::group_with(group), all_backends);
}

void add_group(const ProcessGroup& group, std::string name, const std::vector<std::int64_t>& ranks,
               bool sets_batches_apart) {
  static std::once_flag once;
  std::call_once(once, hook_calls);
  with_job([&](const auto& job) {
    job->add_group(group, std::move(name), {ranks.begin(), ranks.end()}, sets_batches_apart);
  });
}

void remove_group(const ProcessGroup& group) {
  with_job([&](const auto& job) { job->remove_group(group); });
}

/// The group that this thread is making.
struct Founding {
  std::shared_ptr<HostTracker> tracker = std::make_shared<HostTracker>();
  HostTracker::Inside inside{*tracker};

  Founding() = default;
  Founding(const Founding&) = delete;
  Founding& operator=(const Founding&) = delete;
  ~Founding() { tracker->end(); }
};

thread_local std::optional<Founding> founding;

/// Members that know a group by different names never meet. If its backend `connects` at once, they
/// wait for each other here, where the wait can be seen and ended.
void begin_founding(const std::string& name, const std::vector<std::int64_t>& ranks,
                    std::int64_t timeout_ms, bool connects) {
  with_job([&](const auto& job) {
    detail::Guard& guard = job->guard();
    detail::GuardedCall request{.summary = {},
                                .on_host = true,
                                .timeout = Timeout(timeout_ms),
                                .site = detail::runtime().site(),
                                .subject = "torch's group " + name};
    request.summary.set_label("new_group()");
    const auto call =
        guard.begin(guard.founders(name, {ranks.begin(), ranks.end()}), std::move(request));
    if (!connects) return;
    guard.watch(call, founding.emplace().tracker, 0);
    guard.await_agreement(call, [] { return false; });
  });
}

void end_founding() {
  founding.reset();
  with_job([](const auto& job) { job->guard().check(); });
}

void await_verdict() {
  with_job([](const auto& job) { job->guard().await_verdict(); });
}

void extend_timeouts(std::int64_t milliseconds) {
  with_job([&](const auto& job) { job->extend_timeouts(Timeout(milliseconds)); });
}

thread_local detail::Guard::Reading synchronizing;

void begin_synchronize() {
  with_job([](const auto& job) { synchronizing = job->guard().begin_read(0); });
}

void end_synchronize() {
  synchronizing = nullptr;
  with_job([](const auto& job) { job->guard().end_read(); });
}

void begin_coalescing(const ProcessGroup& group) {
  with_job([&](const auto& job) { job->exchange_batch(group, std::make_shared<Batch>()); });
}

/// `work` is what the backend has returned for the batch; a backend that has none has ordered the
/// current stream after it.
std::optional<WorkHandle> end_coalescing(const ProcessGroup& group,
                                         std::optional<WorkHandle> work) {
  with_job([&](const auto& job) {
    const auto batch = job->exchange_batch(group, nullptr);
    if (!batch || batch->calls.empty()) return;
    if (work) {
      work = c10::make_intrusive<DeviceWork>(job, std::move(*work), *batch, false);
    } else {
      order_after(job->guard(), *batch);
    }
    job->guard().check();
  });
  return work;
}

std::optional<c10::intrusive_ptr<GraphCalls>> end_capture() {
  auto calls = GraphCalls::end_capture();
  return calls ? std::optional(std::move(calls)) : std::nullopt;
}

void begin_replay(const c10::intrusive_ptr<GraphCalls>& calls) {
  with_job([&](const auto& /*job*/) { calls->begin_replay(); });
}

void end_replay(const c10::intrusive_ptr<GraphCalls>& calls) { calls->end_replay(); }

}  // namespace

TORCH_LIBRARY(instep_guard, library) {
  library.class_<GraphCalls>("GraphCalls");
  library.def("start", start);
  library.def("stop", GuardedJob::stop);
  library.def("add_group", add_group);
  library.def("remove_group", remove_group);
  library.def("begin_founding", begin_founding);
  library.def("end_founding", end_founding);
  library.def("exchange_subject", exchange_subject);
  library.def("await_verdict", await_verdict);
  library.def("dump() -> ()");  // Python implements it, since only there is torch's dump stable.
  library.def("extend_timeouts", extend_timeouts);
  library.def("begin_synchronize", begin_synchronize);
  library.def("end_synchronize", end_synchronize);
  library.def("begin_coalescing", begin_coalescing);
  library.def("end_coalescing", end_coalescing);
  library.def("begin_capture", GraphCalls::begin_capture);
  library.def("end_capture", end_capture);
  library.def("begin_replay", begin_replay);
  library.def("end_replay", end_replay);
}

}  // namespace instep::adapter
