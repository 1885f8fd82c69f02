#include "guarded_work.hpp"

#include <c10/util/ScopeExit.h>

#include "../work.hpp"

namespace instep::adapter {
namespace {

using Clock = std::chrono::steady_clock;

/// Null for a backend whose works have none.
c10::intrusive_ptr<Future> future_of(c10d::Work& work) {
  try {
    return work.getFuture();
  } catch (const c10::Error&) {
    return nullptr;
  }
}

}  // namespace

void order_after(detail::Guard& guard, const Batch& batch) {
  const c10::Stream stream = current_stream(batch.tracker->device());
  batch.tracker->follow(stream);
  for (const auto& call : batch.calls) guard.watch(call, batch.tracker, stream.hash());
}

void await_stream(const c10::Stream& stream) {
  const auto job = GuardedJob::current();
  if (!job) return stream.synchronize();
  try {
    read_device(job->guard(), stream.hash(), [&] { stream.synchronize(); });
  } catch (...) {
    rethrow_typed();
  }
}

DeviceWork::DeviceWork(std::shared_ptr<GuardedJob> job, WorkHandle inner, Batch batch,
                       bool is_barrier)
    : GuardedWork(std::move(job), std::move(inner)),
      batch_(std::move(batch)),
      is_barrier_(is_barrier) {
  batch_.tracker->follow(inner_);
}

void DeviceWork::note_wait() {
  c10d::Work::synchronize();  // Clears torch's registry of work, which knows this object.
  if (!Devices::instance().is_capturing()) order_after(guard(), batch_);
}

bool DeviceWork::isCompleted() {
  try {
    // A program that polls for a copy to pinned memory has no other read for the guard to see.
    const bool completed = inner_->isCompleted();
    if (completed) guard().end_read();
    guard().check();
    return completed;
  } catch (...) {
    rethrow_typed();
  }
}

bool DeviceWork::wait(Timeout timeout) {
  bool waited = false;
  try {
    if (is_barrier_ && timeout == kNoTimeout) {
      guard().await_agreement(batch_.calls.front(), [] { return false; });
    }
    // It blocks in a barrier, with a timeout, and under TORCH_NCCL_BLOCKING_WAIT.
    try {
      waited = inner_->wait(timeout);
    } catch (const std::exception&) {
      guard().check();
      throw;
    }
    guard().check();
  } catch (...) {
    rethrow_typed();
  }
  note_wait();
  return waited;
}

void DeviceWork::synchronize() {
  inner_->synchronize();
  note_wait();
}

HostWork::HostWork(std::shared_ptr<GuardedJob> job, WorkHandle inner, detail::Guard::Ticket call,
                   std::shared_ptr<HostTracker> tracker, std::shared_ptr<Copies> copies,
                   bool is_message)
    : GuardedWork(std::move(job), std::move(inner)),
      call_(std::move(call)),
      tracker_(std::move(tracker)),
      copies_(std::move(copies)),
      future_(is_message ? nullptr : future_of(*inner_)),
      is_message_(is_message) {
  if (!future_) {
    tracker_->end();  // Until it is awaited, nothing shows whether it is still in flight.
    return;
  }
  future_->addCallback(
      [job = job_, call = call_, tracker = tracker_, copies = copies_](Future& inner) {
        std::exception_ptr verdict;
        std::optional<c10::IValue> value;
        try {
          if (inner.hasError()) {
            job->guard().explain(call);
          } else {
            job->guard().verify(call);
            if (copies) {
              copies->write_back();
              value = copies->restored(inner.value());
            }
          }
        } catch (const Error&) {
          verdict = std::current_exception();
        }
        const auto running = job->guard().begin_callbacks();
        tracker->settle(verdict, &inner, std::move(value));
        job->guard().wake();
      });
}

bool HostWork::isCompleted() {
  if (tracker_->verdict()) return true;
  return tracker_->is_settled() && inner_->isCompleted();
}

std::exception_ptr HostWork::exception() const {
  return tracker_->verdict() ? tracker_->verdict() : inner_->exception();
}

std::vector<at::Tensor> HostWork::result() {
  if (tracker_->verdict()) std::rethrow_exception(tracker_->verdict());
  return copies_ ? copies_->restored(inner_->result()).toTensorVector() : inner_->result();
}

bool HostWork::wait(Timeout timeout) {
  try {
    const bool waited = future_ ? await_future(timeout) : await_backend(timeout);
    c10d::Work::synchronize();  // Clears torch's registry of work, which knows this object.
    return waited;
  } catch (...) {
    rethrow_typed();
  }
}

/// A wait's own timeout is no failure: the program may wait again.
bool HostWork::await_future(Timeout timeout) {
  const auto began = Clock::now();
  guard().await(call_, [&] {
    return tracker_->is_settled() || (timeout != kNoTimeout && Clock::now() - began > timeout);
  });
  if (!tracker_->is_settled()) {
    inner_->wait(Timeout(1));  // Throws the backend's own error, unless it has just finished.
    guard().await(call_, [&] { return tracker_->is_settled(); });
  }
  if (tracker_->verdict()) std::rethrow_exception(tracker_->verdict());
  return inner_->wait(kNoTimeout);
}

bool HostWork::await_backend(Timeout timeout) {
  // Only now is it watched: Gloo lets a receive stay open for ever, if nobody waits for it.
  const auto waiting = std::make_shared<HostTracker>();
  const auto ended = c10::make_scope_exit([&] { waiting->end(); });
  const HostTracker::Inside inside(*waiting, inner_);
  if (timeout == kNoTimeout) {
    guard().watch(call_, waiting, 0);
    guard().await_agreement(call_, [&] { return is_message_ && inner_->isCompleted(); });
  }
  guard().check();
  bool waited = false;
  try {
    waited = inner_->wait(timeout);
  } catch (const std::exception&) {
    guard().explain(call_);
    throw;
  }
  if (!waited) guard().check();
  if (waited) guard().verify(call_);
  if (waited && copies_) copies_->write_back();
  return waited;
}

void HostWork::synchronize() {
  inner_->synchronize();
  c10d::Work::synchronize();
}

c10::intrusive_ptr<Future> HostWork::getFuture() {
  if (!future_) return inner_->getFuture();
  guard().expect_unseen_wait(call_);
  auto future = tracker_->future_for(future_);
  if (!copies_ || future != future_ || future_->hasError()) return future;
  future = future_->createInstance(future_->elementType());
  future->markCompleted(copies_->restored(future_->value()));
  return future;
}

}  // namespace instep::adapter
