#include "gloo_network.hpp"

#include <ATen/ThreadLocalState.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <atomic>
#include <cstring>
#include <future>
#include <list>
#include <mutex>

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

/// One all-to-all, of Gloo's messages. It has a thread, since a message has no future, and blocks
/// while it connects.
class Trade {
 public:
  Trade(c10d::Backend& gloo, detail::Transfer transfer, int tag, bool is_connected,
        detail::Network::OnEnd on_end)
      : gloo_(gloo), transfer_(std::move(transfer)), tag_(tag), on_end_(std::move(on_end)) {
    if (is_connected) post();
    thread_ = std::async(std::launch::async, &Trade::run, this, /*is_posted=*/is_connected);
  }

  [[nodiscard]] bool has_ended() const {
    return thread_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }

  /// Gloo lets go of a message's memory when its Work is destroyed, as after a timeout of its own.
  void stop_if_lent() {
    if (!transfer_.is_lent) return;
    {
      const std::scoped_lock lock(mutex_);
      is_stopped_ = true;
      for (const auto& work : works_) work->abort();
    }
    thread_.wait();
  }

 private:
  void run(bool is_posted) {
    std::optional<std::string> failure;
    try {
      if (!is_posted) post();
      for (const auto& work : works_) work->wait();
    } catch (const std::exception& error) {
      failure = error.what();
    }
    const std::scoped_lock lock(mutex_);
    works_.clear();
    on_end_(is_stopped_ ? "the transfer was stopped" : failure);
  }

  /// Gloo's own all-to-all sends first. Its word that it is ready to receive then waits behind that
  /// data, so the two directions of a link take turns. It also connects leaders that trade nothing.
  void post() {
    const detail::LeaderBlocks& sent = transfer_.sent;
    const detail::LeaderBlocks& received = transfer_.received;
    const auto me = static_cast<std::size_t>(gloo_.getRank());
    const std::size_t size = sent.size();
    for (std::size_t turn = 1; turn < size; ++turn) {
      const std::size_t from = (me + size - turn) % size;
      if (received[from].empty()) continue;
      std::vector block{tensor_over(received[from])};
      works_.push_back(gloo_.recv(block, static_cast<int>(from), tag_));
    }
    for (std::size_t turn = 1; turn < size; ++turn) {
      const std::size_t to = (me + turn) % size;
      if (sent[to].empty()) continue;
      std::vector block{tensor_over(sent[to])};
      works_.push_back(gloo_.send(block, static_cast<int>(to), tag_));
    }
    if (!sent[me].empty()) std::memcpy(received[me].data(), sent[me].data(), sent[me].size());
  }

  c10d::Backend& gloo_;
  detail::Transfer transfer_;
  int tag_;
  detail::Network::OnEnd on_end_;
  std::mutex mutex_;  // Between stopping a lent trade, which is posted by then, and its end.
  bool is_stopped_ = false;
  std::vector<c10::intrusive_ptr<c10d::Work>> works_;
  std::future<void> thread_;  // Last, since destroying it waits for the thread.
};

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
    // Gloo would take over the caller's modes, such as a profiler's or a dispatch mode.
    const at::ThreadLocalStateGuard plain(plain_state_);
    if (transfer.operation == detail::Operation::all_to_all) {
      return start_trade(transfer, std::move(on_end));
    }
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

  void stop_borrowing() override {
    for (Trade& each : trades_) each.stop_if_lent();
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

  void start_trade(const detail::Transfer& transfer, OnEnd on_end) {
    std::erase_if(trades_, std::mem_fn(&Trade::has_ended));
    tag_ = (tag_ + 1) % std::numeric_limits<int>::max();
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
    trades_.emplace_back(*gloo_, transfer, tag_, can_borrow(), std::move(noting));
  }

  c10::intrusive_ptr<c10d::Store> store_;
  c10::intrusive_ptr<c10d::Backend> gloo_;
  at::ThreadLocalState plain_state_;  // That of the thread of instep's which has made this.
  int tag_ = 0;
  std::atomic<bool> is_connected_ = false;  // To every other leader.
  std::list<Trade> trades_;                 // Last, since destroying them waits for their threads.
};

}  // namespace

std::shared_ptr<detail::Network> network_of(const ProcessGroup& holder) {
  return std::make_shared<GlooNetwork>(holder);
}

}  // namespace instep::adapter
