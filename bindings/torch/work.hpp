// One c10d call: the core's calls that it takes, and the Work that torch gets for it.
#pragma once

#include <memory>
#include <optional>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "instep/detail/access.hpp"
#include "pending_futures.hpp"
#include "staging.hpp"

namespace instep::adapter {

/// Rethrows the current exception in the form in which it reaches Python with its type.
[[noreturn]] void rethrow_typed();

class TorchWork final : public c10d::Work {
 public:
  /// `title` and `inputs` are what the profiler shows; `results` is the value of the future.
  TorchWork(int rank, c10d::OpType type, const char* title, const std::vector<at::Tensor>& inputs,
            std::vector<at::Tensor> results);

  /// Runs `calls` on this thread.
  void run(const Group& group, std::span<detail::Call> calls, const Staging& staging);
  /// `futures` is null for a message.
  void start(const Group& group, std::span<detail::Call> calls, Staging staging,
             std::shared_ptr<PendingFutures> futures);
  void complete(const std::exception_ptr& error);

  bool wait(std::chrono::milliseconds timeout) override;
  [[nodiscard]] int sourceRank() const override;
  std::vector<at::Tensor> result() override;
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

 private:
  std::vector<at::Tensor> results_;
  std::shared_ptr<PendingFutures> futures_;
  std::optional<instep::Work> last_;  // Calls end in order, so the last stands for all.

  std::mutex future_mutex_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;  // Made when asked for; most calls never are.
  std::optional<std::exception_ptr> outcome_;
};

}  // namespace instep::adapter
