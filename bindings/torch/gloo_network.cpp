#include "gloo_network.hpp"

#include <ATen/ThreadLocalState.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <array>
#include <atomic>
#include <list>
#include <mutex>

#include "gloo_trade.hpp"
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

/// Calls `on_end` at its own second call, with the first failure.
detail::Network::OnEnd after_two(detail::Network::OnEnd on_end) {
  struct Ends {
    std::mutex mutex;
    int left = 2;
    std::optional<std::string> failure;
  };
  return [ends = std::make_shared<Ends>(), on_end = std::move(on_end)](const auto& failure) {
    const std::scoped_lock lock(ends->mutex);
    if (!ends->failure) ends->failure = failure;
    if (--ends->left == 0) on_end(ends->failure);
  };
}

class GlooNetwork final : public detail::Network {
 public:
  explicit GlooNetwork(const ProcessGroup& holder)
      : store_(holder->getStore()), gloo_(holder->getBackend(c10::DeviceType::CPU)) {}
  GlooNetwork(const GlooNetwork&) = delete;
  GlooNetwork& operator=(const GlooNetwork&) = delete;
  ~GlooNetwork() override {
    if (is_stopped_ && greeting_) greeting_->disconnect();  // It may have ended only since.
  }

  std::string address() override {
    const std::string key = key_of(gloo_->getRank());
    if (!store_->check({key})) throw Error("this torch's Gloo keeps its address under another key");
    return store_->get_to_str(key);
  }

  void meet(const std::vector<std::string>& addresses) override {
    for (int rank = 0; const std::string& address : addresses) store_->set(key_of(rank++), address);
  }

  void start(const detail::Transfer& transfer, OnEnd on_end) override {
    // Gloo would take over the caller's modes, such as a profiler's or a dispatch mode.
    const at::ThreadLocalStateGuard plain(plain_state_);
    if (transfer.operation == detail::Operation::all_to_all) {
      return start_trade(transfer, std::move(on_end));
    }
    if (!greeting_) greet(on_end = after_two(std::move(on_end)));
    launch(transfer)->getFuture()->addCallback(
        [on_end = std::move(on_end)](c10::ivalue::Future& future) {
          on_end(future.hasError() ? std::optional(future.tryRetrieveErrorMessage())
                                   : std::nullopt);
        },
        /*uses_future=*/false);
  }

  /// A message that is still connecting cannot be stopped.
  [[nodiscard]] bool can_borrow() const override {
    return is_connected_.load(std::memory_order_relaxed);  // Relaxed: see where it is set.
  }

  void stop() override {
    is_stopped_ = true;
    for (Trade& each : trades_) each.stop_if_lent();
    if (greeting_) greeting_->disconnect();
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

  /// A collective of Gloo's that fails drops its other messages, and only a Trade can disconnect.
  void greet(const OnEnd& on_end) {
    const auto me = static_cast<std::size_t>(gloo_->getRank());
    const auto size = static_cast<std::size_t>(gloo_->getSize());
    detail::Transfer ring{.operation = detail::Operation::all_to_all,
                          .sent = detail::LeaderBlocks(size),
                          .received = detail::LeaderBlocks(size)};
    ring.sent[(me + 1) % size] = std::span(greeting_bytes_).first(1);
    ring.received[(me + size - 1) % size] = std::span(greeting_bytes_).last(1);
    greeting_.emplace(*gloo_, std::move(ring), next_tag(), can_borrow(), on_end);
  }

  int next_tag() { return tag_ = (tag_ + 1) % std::numeric_limits<int>::max(); }

  void start_trade(const detail::Transfer& transfer, OnEnd on_end) {
    std::erase_if(trades_, std::mem_fn(&Trade::has_ended));
    int peers = 0;
    for (int host = 0; const auto block : transfer.received) {
      peers += static_cast<int>(host++ != gloo_->getRank() && !block.empty());
    }
    auto noting = [this, reaches_all = peers + 1 == gloo_->getSize(),
                   on_end = std::move(on_end)](const std::optional<std::string>& failure) {
      // Relaxed: it says only that Gloo will not block, and Gloo locks what it has connected.
      if (reaches_all && !failure) is_connected_.store(true, std::memory_order_relaxed);
      on_end(failure);
    };
    trades_.emplace_back(*gloo_, transfer, next_tag(), can_borrow(), std::move(noting));
  }

  c10::intrusive_ptr<c10d::Store> store_;
  c10::intrusive_ptr<c10d::Backend> gloo_;
  at::ThreadLocalState plain_state_;  // That of the thread of instep's which has made this.
  int tag_ = 0;
  std::atomic<bool> is_connected_ = false;  // To every other leader.
  bool is_stopped_ = false;
  std::array<std::byte, 2> greeting_bytes_ = {};
  // Last, since destroying them waits for their threads.
  std::optional<Trade> greeting_;
  std::list<Trade> trades_;
};

}  // namespace

std::shared_ptr<detail::Network> network_of(const ProcessGroup& holder) {
  return std::make_shared<GlooNetwork>(holder);
}

}  // namespace instep::adapter
