#include "gloo_network.hpp"

#include <ATen/ThreadLocalState.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <cstring>
#include <future>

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

std::vector<std::span<std::byte>> blocks_of(std::span<std::byte> data,
                                            const std::vector<std::size_t>& sizes) {
  std::vector<std::span<std::byte>> blocks;
  blocks.reserve(sizes.size());
  for (std::size_t first = 0; const std::size_t size : sizes) {
    blocks.push_back(data.subspan(std::exchange(first, first + size), size));
  }
  return blocks;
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
    if (transfer.operation == detail::Operation::all_to_all) {
      return start_trade(transfer, std::move(on_end));
    }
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
    std::vector inputs{tensor_over(transfer.input)};
    std::vector<std::vector<at::Tensor>> blocks{outputs.front().chunk(gloo_->getSize())};
    return gloo_->allgather(blocks, inputs);
  }

  /// On a thread, since a message blocks while it connects, and has no future.
  void start_trade(const detail::Transfer& transfer, OnEnd on_end) {
    std::erase_if(trades_, [](const std::future<void>& each) {
      return each.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    });
    tag_ = (tag_ + 1) % std::numeric_limits<int>::max();
    auto run = [this, transfer, tag = tag_, on_end = std::move(on_end)] {
      std::optional<std::string> failure;
      try {
        trade(transfer, tag);
      } catch (const std::exception& error) {
        failure = error.what();
      }
      on_end(failure);
    };
    trades_.push_back(std::async(std::launch::async, std::move(run)));
  }

  /// Gloo's own all-to-all sends first. Its word that it is ready to receive then waits behind that
  /// data, so the two directions of a link take turns. It also connects leaders that trade nothing.
  void trade(const detail::Transfer& transfer, int tag) const {
    const auto sent = blocks_of(transfer.input, transfer.sends);
    const auto received = blocks_of(transfer.output, transfer.receives);
    const auto me = static_cast<std::size_t>(gloo_->getRank());
    const std::size_t size = sent.size();
    std::vector<c10::intrusive_ptr<c10d::Work>> works;
    for (std::size_t turn = 1; turn < size; ++turn) {
      const std::size_t from = (me + size - turn) % size;
      if (received[from].empty()) continue;
      std::vector block{tensor_over(received[from])};
      works.push_back(gloo_->recv(block, static_cast<int>(from), tag));
    }
    for (std::size_t turn = 1; turn < size; ++turn) {
      const std::size_t to = (me + turn) % size;
      if (sent[to].empty()) continue;
      std::vector block{tensor_over(sent[to])};
      works.push_back(gloo_->send(block, static_cast<int>(to), tag));
    }
    if (!sent[me].empty()) std::memcpy(received[me].data(), sent[me].data(), sent[me].size());
    for (const auto& work : works) work->wait();
  }

  c10::intrusive_ptr<c10d::Store> store_;
  c10::intrusive_ptr<c10d::Backend> gloo_;
  at::ThreadLocalState plain_state_;  // That of the thread of instep's which has made this.
  int tag_ = 0;
  std::vector<std::future<void>> trades_;  // Last, since destroying them waits for their threads.
};

}  // namespace

std::shared_ptr<detail::Network> network_of(const ProcessGroup& holder) {
  return std::make_shared<GlooNetwork>(holder);
}

}  // namespace instep::adapter
