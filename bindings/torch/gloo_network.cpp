#include "gloo_network.hpp"

#include <ATen/ThreadLocalState.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include "staging.hpp"

namespace instep::adapter {
namespace {

c10d::ReduceOp reduce_op_of(Op op) {
  using enum c10d::ReduceOp::RedOpType;
  for (const auto kind : {SUM, PRODUCT, MIN, MAX, BAND, BOR, BXOR}) {
    if (op_of(kind) == op) return kind;
  }
  throw std::invalid_argument("Gloo has no such reduction");
}

at::Tensor tensor_over(std::span<std::byte> data, DType dtype = DType::uint8) {
  for (const auto type : {at::kByte, at::kChar, at::kInt, at::kLong, at::kFloat, at::kDouble}) {
    if (dtype_of(type) != dtype) continue;
    const auto count = static_cast<std::int64_t>(data.size() / size_of(dtype));
    const auto options = at::TensorOptions(type).device(at::kCPU);
    return count == 0 ? at::empty({0}, options) : at::from_blob(data.data(), {count}, options);
  }
  throw std::invalid_argument("Gloo has no such type");
}

class GlooNetwork final : public detail::Network {
 public:
  explicit GlooNetwork(const ProcessGroup& holder)
      : store_(holder->getStore()), gloo_(holder->getBackend(c10::DeviceType::CPU)) {}

  std::string address() override {
    const std::string key = key_of(gloo_->getRank());
    if (!store_->check({key})) throw Error("this torch's Gloo keeps its address under another key");
    return store_->get_to_str(key);
  }

  void meet(const std::vector<std::string>& addresses) override {
    for (int rank = 0; const std::string& address : addresses) store_->set(key_of(rank++), address);
  }

  void start(const detail::Transfer& transfer, OnEnd on_end) override {
    // Gloo's threads take over the caller's modes, such as a profiler's or a dispatch mode.
    const at::ThreadLocalStateGuard plain(plain_state_);
    launch(transfer)->getFuture()->addCallback(
        [on_end = std::move(on_end)](c10::ivalue::Future& future) {
          on_end(future.hasError() ? std::optional(future.tryRetrieveErrorMessage())
                                   : std::nullopt);
        },
        /*uses_future=*/false);
  }

 private:
  /// Where Gloo looks for a rank's address on its first device.
  static std::string key_of(int rank) { return "0/" + std::to_string(rank); }

  c10::intrusive_ptr<c10d::Work> launch(const detail::Transfer& transfer) {
    std::vector outputs{tensor_over(transfer.output, transfer.dtype)};
    at::Tensor input = tensor_over(transfer.input);
    if (transfer.operation == detail::Operation::all_reduce) {
      c10d::AllreduceOptions options;
      options.reduceOp = reduce_op_of(transfer.reduction);
      return gloo_->allreduce(outputs, options);
    }
    if (transfer.operation == detail::Operation::broadcast) {
      c10d::BroadcastOptions options;
      options.rootRank = transfer.root;
      return gloo_->broadcast(outputs, options);
    }
    if (transfer.operation == detail::Operation::all_gather) {
      std::vector inputs{input};
      std::vector<std::vector<at::Tensor>> blocks{outputs.front().chunk(gloo_->getSize())};
      return gloo_->allgather(blocks, inputs);
    }
    std::vector<std::int64_t> sends(transfer.sends.begin(), transfer.sends.end());
    std::vector<std::int64_t> receives(transfer.receives.begin(), transfer.receives.end());
    return gloo_->alltoall_base(outputs.front(), input, receives, sends);
  }

  c10::intrusive_ptr<c10d::Store> store_;
  c10::intrusive_ptr<c10d::Backend> gloo_;
  at::ThreadLocalState plain_state_;  // That of the thread of instep's which has made this.
};

}  // namespace

std::shared_ptr<detail::Network> network_of(const ProcessGroup& holder) {
  return std::make_shared<GlooNetwork>(holder);
}

}  // namespace instep::adapter
