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

/// For good, since another thread may be inside a kernel at any time.
void install_hooks() {
  using torch::Library;
  constexpr auto key = c10::DispatchKey::BackendSelect;
  static auto* const c10d = new Library(Library::IMPL, "c10d", key, __FILE__, __LINE__);
  for (const Operator& op : c10d_operators()) {
    const auto known = c10::Dispatcher::singleton().findSchema({c10::str("c10d::", op.name), ""});
    if (!known) continue;
    c10d->impl(op.name, torch::CppFunction::makeFromBoxedFunctor(
                            std::make_unique<GuardedOperator>(Signature(op, known->schema()))));
  }
  static auto* const aten = new Library(Library::IMPL, "aten", key, __FILE__, __LINE__);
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

void start(std::int64_t group) {
  static std::once_flag once;
  std::call_once(once, install_hooks);
  GuardedJob::start(detail::Access::group_with(group));
}

void add_group(const ProcessGroup& group, std::string name,
               const std::vector<std::int64_t>& ranks) {
  with_job([&](const auto& job) {
    job->add_group(group, std::move(name), {ranks.begin(), ranks.end()});
  });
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

/// Call it before the backend launches the batch, which may block.
void watch_coalesced(const ProcessGroup& group) {
  with_job([&](const auto& job) {
    const auto batch = job->exchange_batch(group, nullptr);
    if (!batch) return;
    for (const auto& call : batch->calls) job->guard().watch(call, batch->tracker, 0);
    job->exchange_batch(group, batch);
  });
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
  library.def("extend_timeouts", extend_timeouts);
  library.def("begin_synchronize", begin_synchronize);
  library.def("end_synchronize", end_synchronize);
  library.def("begin_coalescing", begin_coalescing);
  library.def("watch_coalesced", watch_coalesced);
  library.def("end_coalescing", end_coalescing);
  library.def("begin_capture", GraphCalls::begin_capture);
  library.def("end_capture", end_capture);
  library.def("begin_replay", begin_replay);
  library.def("end_replay", end_replay);
}

}  // namespace instep::adapter
