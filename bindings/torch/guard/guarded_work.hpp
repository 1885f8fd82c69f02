// What a guarded call returns: the backend's work, with waits that the guard sees.
#pragma once

#include "copies.hpp"
#include "job.hpp"

namespace instep::adapter {

/// Passes on what the guard has no part in.
class GuardedWork : public c10d::Work {
 public:
  GuardedWork(std::shared_ptr<GuardedJob> job, WorkHandle inner)
      : c10d::Work(-1, inner->retrieveOpType()), job_(std::move(job)), inner_(std::move(inner)) {}

  bool isCompleted() override { return inner_->isCompleted(); }
  bool isSuccess() const override { return inner_->isSuccess(); }
  std::exception_ptr exception() const override { return inner_->exception(); }
  int sourceRank() const override { return inner_->sourceRank(); }
  std::vector<at::Tensor> result() override { return inner_->result(); }
  void blockCurrentStream() override { inner_->blockCurrentStream(); }
  void abort() override { inner_->abort(); }
  c10::intrusive_ptr<Future> getFuture() override { return inner_->getFuture(); }
  c10::intrusive_ptr<Future> getFutureResult() override { return inner_->getFutureResult(); }
  float getDuration() const override { return inner_->getDuration(); }
  std::uint64_t getSequencenumber() const override { return inner_->getSequencenumber(); }
#if INSTEP_TORCH_HAS_WORK_TIMEOUT
  Timeout getTimeout() const override { return inner_->getTimeout(); }
#endif

 protected:
  [[nodiscard]] detail::Guard& guard() const { return job_->guard(); }

  const std::shared_ptr<GuardedJob> job_;
  const WorkHandle inner_;
};

/// Waiting for it orders a stream, and blocks only for a barrier.
class DeviceWork final : public GuardedWork {
 public:
  DeviceWork(std::shared_ptr<GuardedJob> job, WorkHandle inner, Batch batch, bool is_barrier);

  bool isCompleted() override;
  bool wait(Timeout timeout) override;
  void synchronize() override;

 private:
  void note_wait();

  Batch batch_;
  bool is_barrier_;
};

/// Waiting for it blocks. A collective's end is learnt from its future, and a message has none.
class HostWork final : public GuardedWork {
 public:
  HostWork(std::shared_ptr<GuardedJob> job, WorkHandle inner, detail::Guard::Ticket call,
           std::shared_ptr<HostTracker> tracker, std::shared_ptr<Copies> copies, bool is_message);

  bool isCompleted() override;
  bool isSuccess() const override { return !tracker_->verdict() && inner_->isSuccess(); }
  std::exception_ptr exception() const override;
  std::vector<at::Tensor> result() override;
  bool wait(Timeout timeout) override;
  void synchronize() override;
  c10::intrusive_ptr<Future> getFuture() override;

 private:
  bool await_future(Timeout timeout);
  bool await_backend(Timeout timeout);

  detail::Guard::Ticket call_;
  std::shared_ptr<HostTracker> tracker_;
  std::shared_ptr<Copies> copies_;  // May be null.
  c10::intrusive_ptr<Future> future_;
  bool is_message_;
};

/// Tells the guard that the current stream comes after the calls of `batch`.
void order_after(detail::Guard& guard, const Batch& batch);

/// Waits for `stream`, under the guard if there is one.
void await_stream(const c10::Stream& stream);

/// Runs `action`, which waits for a device and may read from it; see Guard::begin_read.
template <class Action>
void read_device(detail::Guard& guard, std::uint64_t stream, Action action) {
  auto reading = guard.begin_read(stream);
  try {
    action();
  } catch (const std::exception&) {
    guard.check();
    throw;
  }
  reading = nullptr;
  guard.end_read();
}

}  // namespace instep::adapter
