#include "work.hpp"

#include <ATen/record_function.h>

#include "instep/detail/runtime.hpp"

namespace instep::adapter {
namespace {

using detail::Access;

void settle(c10::ivalue::Future& future, const std::exception_ptr& error,
            const std::vector<at::Tensor>& results) {
  if (error) {
    future.setError(error);
  } else {
    future.markCompleted(c10::IValue(results));
  }
}

}  // namespace

void rethrow_typed() {
  std::rethrow_exception(detail::runtime().translate(std::current_exception()));
}

TorchWork::TorchWork(int rank, c10d::OpType type, const char* title,
                     const std::vector<at::Tensor>& inputs, std::vector<at::Tensor> results)
    : c10d::Work(rank, type, at::hasCallbacks() ? title : nullptr,
                 at::hasCallbacks() ? std::optional(inputs) : std::nullopt),
      results_(std::move(results)) {}

void TorchWork::run(const Group& group, std::span<detail::Call> calls, const Staging& staging) {
  if (staging.must_read()) calls.front().prepare = [&] { staging.read(); };
  for (const detail::Call& call : calls) Access::run(group, call);
  staging.write_back();
  complete(nullptr);
}

void TorchWork::start(const Group& group, std::span<detail::Call> calls, Staging staging,
                      std::shared_ptr<PendingFutures> futures) {
  const auto held = std::make_shared<Staging>(std::move(staging));
  if (!futures) {
    held->read();
  } else if (held->must_read()) {
    calls.front().prepare = [held] { held->read(); };
  }
  futures_ = std::move(futures);
  for (const detail::Call& call : calls.first(calls.size() - 1)) {
    std::ignore = Access::start(group, call, [held](const std::exception_ptr&) {});
  }
  auto self = c10::intrusive_ptr<TorchWork>::unsafe_reclaim_from_nonowning(this);
  last_ = Access::start(group, calls.back(), [held, self](std::exception_ptr error) mutable {
    const auto work = std::move(self);  // Or the work would own itself, through its task.
    try {
      if (!error) held->write_back();
    } catch (...) {
      error = std::current_exception();
    }
    work->complete(error ? detail::runtime().translate(error) : nullptr);
  });
  if (futures_) futures_->note_call();
}

void TorchWork::complete(const std::exception_ptr& error) {
  // This ends the profiler's event, so it comes first: whoever the future wakes may stop the
  // profiler, which frees the event.
  finish(error);
  std::unique_lock lock(future_mutex_);
  outcome_ = error;
  const auto future = future_;
  lock.unlock();
  if (future) settle(*future, error, results_);
}

bool TorchWork::wait(std::chrono::milliseconds timeout) {
  try {
    if (last_) last_->wait(timeout == kNoTimeout ? std::nullopt : std::optional(timeout));
  } catch (...) {
    rethrow_typed();
  }
  return c10d::Work::wait(kNoTimeout);  // The base class also clears torch's registry of work.
}

int TorchWork::sourceRank() const {
  TORCH_CHECK(last_ && opType_ != c10d::OpType::SEND && c10d::isP2POp(opType_),
              "only a receive has a source rank");
  last_->wait();  // It may be completed and not quite done.
  return last_->source();
}

std::vector<at::Tensor> TorchWork::result() {
  TORCH_CHECK(isCompleted(), "call wait() before result()");
  return results_;
}

c10::intrusive_ptr<c10::ivalue::Future> TorchWork::getFuture() {
  const std::scoped_lock lock(future_mutex_);
  if (!future_) {
    std::vector<c10::Device> devices;
    if (!results_.empty() && !results_.front().is_cpu())
      devices.push_back(results_.front().device());
    future_ = c10::make_intrusive<c10::ivalue::Future>(
        c10::ListType::create(c10::TensorType::get()), devices);
    if (outcome_) settle(*future_, *outcome_, results_);
    if (!outcome_ && futures_) futures_->add(future_);
  }
  if (last_) Access::expect_unseen_wait(*last_);
  return future_;
}

}  // namespace instep::adapter
