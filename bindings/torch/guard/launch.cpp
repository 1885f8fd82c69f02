#include "launch.hpp"

#include <c10/util/ScopeExit.h>

#include "../work.hpp"

namespace instep::adapter {
namespace {

thread_local bool launching = false;

/// One call of an operator, from its notice to its work.
class Launch {
 public:
  Launch(std::shared_ptr<GuardedJob> job, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
         torch::jit::Stack& stack)
      : job_(std::move(job)), guard_(job_->guard()), op_(op), keys_(keys), stack_(stack) {}

  struct Manner {
    bool is_message;
    bool is_barrier;
    bool is_synchronous;
  };

  void on_host(const Route& route, detail::GuardedCall&& request, const Manner& manner) {
    const auto call = guard_.begin(route.group, std::move(request));
    const auto tracker = std::make_shared<HostTracker>();
    auto unless_launched = c10::make_scope_exit([&] { tracker->end(); });
    {
      const HostTracker::Inside inside(*tracker);
      if (!manner.is_message) guard_.watch(call, tracker, 0);  // See HostWork::await_backend().
      // Across hosts both of two ranks that disagree may launch, and Gloo then ends the process.
      if (manner.is_synchronous && (manner.is_barrier || detail::Guard::spans_hosts(call))) {
        await_peers(call);
      }
      run(call);
    }
    if (WorkHandle inner = take_work()) {
      put_work(
          c10::make_intrusive<HostWork>(job_, std::move(inner), call, tracker, manner.is_message));
      unless_launched.release();
    } else {
      guard_.verify(call);
    }
    guard_.check();  // The watcher may have ended the calls in flight before it knew of this one.
  }

  void on_device(const Route& route, detail::GuardedCall&& request, c10::Device device,
                 const Manner& manner) {
    const c10::Stream stream = current_stream(device);
    request.stream = stream.hash();
    const auto call = guard_.begin(route.group, std::move(request));
    if (route.batch) return add_to(*route.batch, call, device);

    auto tracker = std::make_shared<DeviceTracker>(device);
    auto unless_launched = c10::make_scope_exit([&] { tracker->end(); });
    guard_.watch(call, tracker, manner.is_synchronous ? stream.hash() : 0);
    // NCCL blocks in these two anyway, where neither Ctrl-C nor a cycle would be seen.
    if (manner.is_synchronous && (manner.is_barrier || route.is_first)) await_peers(call);
    run(call);
    if (WorkHandle inner = take_work()) {
      put_work(c10::make_intrusive<DeviceWork>(job_, std::move(inner), Batch{tracker, {call}},
                                               manner.is_barrier));
    } else if (manner.is_synchronous) {
      tracker->follow(stream);
    } else {
      tracker->follow_agreement(call);
    }
    unless_launched.release();
    guard_.check();
  }

 private:
  void await_peers(const detail::Guard::Ticket& call) {
    guard_.await_agreement(call, [] { return false; });
  }

  void add_to(Batch& batch, const detail::Guard::Ticket& call, c10::Device device) {
    if (!batch.tracker) batch.tracker = std::make_shared<DeviceTracker>(device);
    run(call);
    batch.calls.push_back(call);
  }

  void run(const detail::Guard::Ticket& call) {
    const auto launched =
        c10::make_scope_exit([outer = std::exchange(launching, true)] { launching = outer; });
    const auto refused = [&] {
      guard_.refuse(call);
      guard_.check();
    };
    try {
      op_.redispatchBoxed(keys_, &stack_);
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

  /// An operator's last result, unless it has none.
  [[nodiscard]] WorkHandle take_work() const {
    if (op_.schema().returns().empty()) return nullptr;
    const c10::IValue& slot = stack_.back().toObjectRef().getSlot(0);
    return c10::static_intrusive_pointer_cast<c10d::Work>(slot.toCapsule());
  }

  void put_work(WorkHandle work) const {
    stack_.back().toObjectRef().setSlot(0, c10::IValue::make_capsule(std::move(work)));
  }

  std::shared_ptr<GuardedJob> job_;
  detail::Guard& guard_;
  const c10::OperatorHandle& op_;
  c10::DispatchKeySet keys_;
  torch::jit::Stack& stack_;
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
  const at::Tensor own = signature_.own_tensor(arguments);
  if (!job || !own.defined() || own.is_meta()) return pass_on();

  const Launch::Manner manner{.is_message = signature_.is_message(),
                              .is_barrier = signature_.is_barrier(),
                              .is_synchronous = signature_.is_synchronous(arguments)};
  const auto route = job->route(object_in<c10d::ProcessGroup>(signature_.group(arguments)),
                                own.device().type(), !manner.is_message);
  auto call = route ? signature_.call(arguments, own, route->ranks) : std::nullopt;
  if (!route || !call) return pass_on();
  call->on_host = route->on_host;
  call->timeout = signature_.timeout(arguments).value_or(route->timeout);
  if (!route->on_host) call->timeout = std::max(call->timeout, route->timeout);  // As NCCL has it.
  Devices::instance().drop_now();
  try {
    call->site = detail::runtime().site();
    if (!route->on_host && Devices::instance().is_capturing()) {
      pass_on();
      return GraphCalls::add(route->group, std::move(*call), own.device());
    }
    Launch launch(std::move(job), op, keys_below(keys), *stack);
    if (route->on_host) return launch.on_host(*route, std::move(*call), manner);
    launch.on_device(*route, std::move(*call), own.device(), manner);
  } catch (...) {
    rethrow_typed();
  }
}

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
