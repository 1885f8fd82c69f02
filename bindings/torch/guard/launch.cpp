#include "launch.hpp"

#include <c10/util/ScopeExit.h>

#include "../work.hpp"

namespace instep::adapter {
namespace {

thread_local bool launching = false;
thread_local std::string subject;

struct Manner {
  bool is_message;
  bool is_barrier;
  bool is_synchronous;
  bool is_monitored = false;
};

/// One call of an operator, from its entry to its work.
class Launch {
 public:
  /// Hands the call to the backend, and returns the backend's work if there is one.
  using Backend = detail::FunctionRef<WorkHandle()>;

  Launch(std::shared_ptr<GuardedJob> job, const Route& route, const Manner& manner, Backend backend)
      : job_(std::move(job)),
        guard_(job_->guard()),
        route_(route),
        manner_(manner),
        backend_(backend),
        turn_(std::in_place, *route.turns, guard_) {}

  /// Returns the work for the caller. `timeout` is the call's own.
  WorkHandle operator()(detail::GuardedCall&& request, std::optional<Timeout> timeout,
                        c10::Device device, std::shared_ptr<Copies> copies) {
    request.on_host = route_.on_host;
    request.timeout = timeout.value_or(route_.timeout);
    // As NCCL has it.
    if (!route_.on_host) request.timeout = std::max(request.timeout, route_.timeout);
    if (!manner_.is_message && !subject.empty()) request.subject = subject;
    if (manner_.is_message && route_.batch && route_.sets_batches_apart) {
      request.subject = "batch_isend_irecv(), which this NCCL needs at both ends";
    }
    try {
      request.site = detail::runtime().site();
      if (route_.on_host) return on_host(std::move(request), std::move(copies));
      Devices::instance().drop_now();
      if (!Devices::instance().is_capturing()) return on_device(std::move(request), device);
      WorkHandle work = backend_();
      GraphCalls::add(route_.group, std::move(request), device);
      return work;
    } catch (...) {
      rethrow_typed();
    }
  }

 private:
  WorkHandle on_host(detail::GuardedCall&& request, std::shared_ptr<Copies> copies) {
    const auto call = guard_.begin(route_.group, std::move(request));
    // Gloo watches this one itself, and programs catch its error and go on.
    if (manner_.is_monitored) return backend_();
    const auto tracker = std::make_shared<HostTracker>();
    auto unless_launched = c10::make_scope_exit([&] { tracker->end(); });
    WorkHandle work;
    {
      const HostTracker::Inside inside(*tracker);
      if (!manner_.is_message) guard_.watch(call, tracker, 0);  // See HostWork::await_backend().
      // Across hosts both of two ranks that disagree may launch, and Gloo then ends the process.
      if (manner_.is_synchronous && (manner_.is_barrier || detail::Guard::spans_hosts(call))) {
        await_peers(call);
      }
      work = run(call);
    }
    if (work) {
      work = c10::make_intrusive<HostWork>(job_, std::move(work), call, tracker, std::move(copies),
                                           manner_.is_message);
      unless_launched.release();
    } else {
      guard_.verify(call);
      if (copies) copies->write_back();
    }
    guard_.check();  // The watcher may have ended the calls in flight before it knew of this one.
    return work;
  }

  WorkHandle on_device(detail::GuardedCall&& request, c10::Device device) {
    const c10::Stream stream = current_stream(device);
    request.stream = stream.hash();
    auto call = guard_.begin(route_.group, std::move(request));
    if (route_.batch) return add_to(*route_.batch, call, device);

    auto tracker = std::make_shared<DeviceTracker>(device);
    auto unless_launched = c10::make_scope_exit([&] { tracker->end(); });
    guard_.watch(call, tracker, manner_.is_synchronous ? stream.hash() : 0);
    // NCCL blocks in these two anyway, where neither Ctrl-C nor a cycle would be seen.
    if (manner_.is_synchronous && (manner_.is_barrier || route_.is_first)) await_peers(call);
    WorkHandle work = run(call);
    if (work) {
      Batch batch{tracker};
      batch.calls.push_back(std::move(call));
      work = c10::make_intrusive<DeviceWork>(std::move(job_), std::move(work), std::move(batch),
                                             manner_.is_barrier);
    } else if (manner_.is_synchronous) {
      tracker->follow(stream);
    } else {
      tracker->follow_agreement(call);
    }
    unless_launched.release();
    guard_.check();
    return work;
  }

  void await_peers(const detail::Guard::Ticket& call) {
    guard_.await_agreement(call, [&] { return turn_->holds_up_another(); });
  }

  /// It is watched at once, since NCCL may connect here, before the batch is launched.
  WorkHandle add_to(Batch& batch, const detail::Guard::Ticket& call, c10::Device device) {
    if (!batch.tracker) batch.tracker = std::make_shared<DeviceTracker>(device);
    auto unless_added = c10::make_scope_exit([&] { batch.tracker->end(); });
    guard_.watch(call, batch.tracker, 0);
    WorkHandle work = run(call);
    batch.calls.push_back(call);
    unless_added.release();
    return work;
  }

  WorkHandle run(const detail::Guard::Ticket& call) {
    const auto launched = c10::make_scope_exit([&, outer = std::exchange(launching, true)] {
      launching = outer;
      turn_.reset();
    });
    const auto refused = [&] {
      guard_.refuse(call);
      guard_.check();
    };
    try {
      return backend_();
    } catch (const c10::ValueError&) {
      refused();
      throw;
    } catch (const c10::TypeError&) {
      refused();
      throw;
    } catch (const std::exception&) {
      guard_.explain(call);
      refused();
      throw;
    }
  }

  std::shared_ptr<GuardedJob> job_;
  detail::Guard& guard_;
  const Route& route_;
  Manner manner_;
  Backend backend_;
  std::optional<Turn> turn_;
};

struct Capture {
  std::mutex mutex;
  c10::intrusive_ptr<GraphCalls> calls;
};

Capture& capture() {
  static auto* const instance = new Capture;  // Never destroyed: threads outlive main().
  return *instance;
}

}  // namespace

bool is_launching() { return launching; }

void GuardedOperator::operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                                 torch::jit::Stack* stack) const {
  const auto pass_on = [&] { op.redispatchBoxed(keys_below(keys), stack); };
  auto job = GuardedJob::current();
  const Signature::Arguments arguments = signature_.arguments_on(*stack);
  const at::Tensor* const own = signature_.own_tensor(arguments);
  if (!job || own == nullptr || !own->defined() || own->is_meta()) return pass_on();
  const c10::Device device = own->device();

  const Manner manner{.is_message = signature_.is_message(),
                      .is_barrier = signature_.is_barrier(),
                      .is_synchronous = signature_.is_synchronous(arguments),
                      .is_monitored = signature_.is_monitored()};
  const auto route = job->route(object_in<c10d::ProcessGroup>(signature_.group(arguments)),
                                device.type(), !manner.is_message);
  auto call = route ? signature_.call(arguments, *own, route->ranks) : std::nullopt;
  if (!route || !call) return pass_on();

  const auto backend = [&]() -> WorkHandle {
    pass_on();
    if (op.schema().returns().empty()) return nullptr;
    const c10::IValue& slot = stack->back().toObjectRef().getSlot(0);  // The last result.
    return c10::static_intrusive_pointer_cast<c10d::Work>(slot.toCapsule());
  };
  Launch launch(std::move(job), *route, manner, backend);
  const auto copies = route->on_host
                          ? Copies::make(signature_.slots_on(*stack), call->summary, route->rank)
                          : nullptr;
  WorkHandle work = launch(std::move(*call), signature_.timeout(arguments), device, copies);
  if (work) stack->back().toObjectRef().setSlot(0, c10::IValue::make_capsule(std::move(work)));
  if (copies && op.schema().returns().size() == 2) {
    c10::IValue& outputs = torch::jit::peek(*stack, 0, 2);
    outputs = copies->restored(outputs);
  }
}

std::string exchange_subject(std::string text) { return std::exchange(subject, std::move(text)); }

void GraphCalls::begin_capture() {
  Devices::instance().set_capturing(true);
  const std::scoped_lock lock(capture().mutex);
  capture().calls.reset();
}

c10::intrusive_ptr<GraphCalls> GraphCalls::end_capture() {
  Devices::instance().set_capturing(false);
  const std::scoped_lock lock(capture().mutex);
  return std::move(capture().calls);
}

void GraphCalls::add(std::shared_ptr<detail::GuardedGroup> group, detail::GuardedCall call,
                     c10::Device device) {
  const std::scoped_lock lock(capture().mutex);
  if (!capture().calls) capture().calls = c10::make_intrusive<GraphCalls>();
  capture().calls->calls_.emplace_back(std::move(group), std::move(call));
  capture().calls->device_ = device;
}

void GraphCalls::begin_replay() {
  const auto job = job_.lock();
  if (!job || job != GuardedJob::current()) return;
  const c10::Device device = device_.value();
  Batch batch{std::make_shared<DeviceTracker>(device)};
  for (auto [group, call] : calls_) {
    call.stream = current_stream(device).hash();
    batch.calls.push_back(job->guard().begin(group, std::move(call)));
  }
  replay_ = std::move(batch);
}

void GraphCalls::end_replay() {
  const auto batch = std::exchange(replay_, std::nullopt);
  if (const auto job = job_.lock(); job && batch) order_after(job->guard(), *batch);
}

}  // namespace instep::adapter
