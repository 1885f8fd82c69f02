// torch.distributed's calls, in terms of the core's.
#pragma once

#include <atomic>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "work.hpp"

namespace instep::adapter {

using ProcessGroup = c10::intrusive_ptr<c10d::ProcessGroup>;

/// Throws std::invalid_argument for one that the core does not have.
Op op_of(const c10d::ReduceOp& op);

class Backend final : public c10d::Backend {
 public:
  using Tensors = std::vector<at::Tensor>;
  using TensorLists = std::vector<Tensors>;
  using Handle = c10::intrusive_ptr<c10d::Work>;

  Backend(Group group, std::chrono::milliseconds timeout);

  [[nodiscard]] const Group& group() const { return group_; }

  [[nodiscard]] const std::string getBackendName() const override { return "instep"; }  // NOLINT
  c10::intrusive_ptr<Options> getBackendOptions() override;
  void setTimeout(Timeout timeout) override { timeout_.store(timeout, std::memory_order_relaxed); }
  c10d::ErrorType getError() override;
  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                          const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& options) override;
  void setSequenceNumberForGroup() override {}
  std::uint64_t getSequenceNumberForGroup() override;
  void shutdown() override { detail::Access::close(group_); }
  void abort() override { detail::Access::abort(group_); }

  /// DDP and FSDP2 ask for their buffers here. The CPU has no index.
  bool supportsTensorAlloc(c10::DeviceIndex index) override { return index < 0; }
  at::Tensor allocateTensor(long count, at::TensorOptions options) override;

  /// Makes barriers wait for the current stream of such a device, as its own backend's would.
  void await_in_barriers(c10::DeviceType device) { barrier_device_ = device; }

  Handle barrier(const c10d::BarrierOptions& options) override;
  void monitoredBarrier(const c10d::BarrierOptions& options, bool names_all) override;
  Handle broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;

  Handle reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;
  Handle allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  Handle allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  Handle allreduce_coalesced(Tensors& tensors,
                             const c10d::AllreduceCoalescedOptions& options) override;

  Handle gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override;
#if INSTEP_TORCH_HAS_GATHER_INTO_TENSOR
  Handle gather_into_tensor(at::Tensor& output, at::Tensor& input,
                            const c10d::GatherOptions& options) override;
#endif
  Handle allgather(TensorLists& outputs, Tensors& inputs,
                   const c10d::AllgatherOptions& options) override;
  Handle _allgather_base(at::Tensor& output, at::Tensor& input,
                         const c10d::AllgatherOptions& options) override;
  Handle allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                             const c10d::AllgatherOptions& options) override;
  Handle allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::AllgatherOptions& options) override;

  Handle scatter(Tensors& outputs, TensorLists& inputs,
                 const c10d::ScatterOptions& options) override;
  Handle reduce_scatter(Tensors& outputs, TensorLists& inputs,
                        const c10d::ReduceScatterOptions& options) override;
  Handle _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                              const c10d::ReduceScatterOptions& options) override;
  Handle reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::ReduceScatterOptions& options) override;

  Handle alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) override;
  Handle alltoall_base(at::Tensor& output, at::Tensor& input,
                       std::vector<std::int64_t>& output_splits,
                       std::vector<std::int64_t>& input_splits,
                       const c10d::AllToAllOptions& options) override;

  Handle send(Tensors& tensors, int destination, int tag) override;
  Handle recv(Tensors& tensors, int source, int tag) override;
  Handle recvAnysource(Tensors& tensors, int tag) override;

 private:
  /// What a c10d call is made of.
  struct Plan {
    Plan(const Backend& backend, std::chrono::milliseconds timeout, bool is_async);

    /// The core's reduction. Ask before any tensor is staged.
    Op reduction(const c10d::ReduceOp& op, const at::Tensor& like);

    CallOptions options{std::source_location()};
    bool asynchronous;
    Staging staging;
    c10::SmallVector<detail::Call, 1> calls;
  };

  Handle execute(Plan& plan, c10d::OpType type, const char* title, const Tensors& inputs,
                 Tensors results);
  Handle all_reduce_each(Tensors& tensors, const c10d::AllreduceOptions& options,
                         c10d::OpType type);
  Handle receive(Tensors& tensors, int source, int tag, c10d::OpType type, const char* title);

  Group group_;
  std::shared_ptr<PendingFutures> futures_ = std::make_shared<PendingFutures>(group_);
  std::optional<c10::DeviceType> barrier_device_;
  std::atomic<Timeout> timeout_;         // Relaxed: it guards no data.
  std::atomic<std::uint64_t> calls_{0};  // Relaxed: only a statistic.
};

}  // namespace instep::adapter
