// A backend for the stand-in that has NCCL's manners. Calls run on streams and trade bare bytes, so
// ranks that disagree hang or read each other's data wrongly. An abort leaves garbage.
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <torch/library.h>
#include <unistd.h>

#include <thread>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "streams.hpp"

namespace standin {
namespace {

using Tensors = std::vector<at::Tensor>;
using TensorLists = std::vector<Tensors>;
using Handle = c10::intrusive_ptr<c10d::Work>;

/// Bytes from one rank to another. The default ordering of its counts publishes them.
struct Pipe {
  std::atomic<std::size_t> written;
  std::atomic<std::size_t> read;
  std::atomic<bool> writer_has_connected;
  std::array<std::byte, 1U << 16U> ring;
};

struct Transfer {
  Pipe* pipe;
  bool is_send;
  Memory rest;

  void advance() {
    std::atomic<std::size_t>& own = is_send ? pipe->written : pipe->read;
    const std::size_t filled = pipe->written - pipe->read;
    const std::size_t at = own % pipe->ring.size();
    const std::size_t count = std::min(
        {rest.bytes.size(), pipe->ring.size() - at, is_send ? pipe->ring.size() - filled : filled});
    if (is_send) std::copy_n(rest.bytes.begin(), count, &pipe->ring.at(at));
    if (!is_send) std::copy_n(&pipe->ring.at(at), count, rest.bytes.begin());
    own += count;
    rest.bytes = rest.bytes.subspan(count);
  }
};

/// One launch: transfers that go on side by side, and then local work.
struct Kernel {
  std::vector<Transfer> transfers;
  std::vector<Task> afterwards;
  std::vector<Memory> outputs;

  void run(const std::atomic<bool>& aborted) {
    while (!transfers.empty() && !aborted) {
      std::set<std::pair<Pipe*, bool>> busy;  // A pipe's transfers take turns.
      for (Transfer& each : transfers) {
        if (busy.emplace(each.pipe, each.is_send).second) each.advance();
      }
      if (std::erase_if(transfers, [](const Transfer& each) { return each.rest.bytes.empty(); }) ==
          0) {
        std::this_thread::sleep_for(std::chrono::microseconds(100));
      }
    }
    if (transfers.empty()) {
      for (const Task& task : afterwards) task();
      return;
    }
    for (const Memory& output : outputs) std::ranges::fill(output.bytes, std::byte{0x42});
  }
};

class StreamWork final : public c10d::Work {
 public:
  StreamWork(const c10::Stream& stream, const Tensors& outputs, bool blocks)
      : device_(stream.device()), blocks_(blocks) {
    end_.record(stream);
    const c10::StreamGuard on_stream(stream);
    future_ =
        c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{device_});
    future_->markCompleted(outputs);
  }

  bool isCompleted() override { return end_.query(); }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }
  bool wait(std::chrono::milliseconds /*timeout*/) override {
    end_.block(c10::impl::VirtualGuardImpl(device_type).getStream(device_));
    if (blocks_) end_.synchronize();
    return true;
  }

 private:
  c10::Device device_;
  bool blocks_;
  c10::Event end_{device_type};
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

/// What a backend that does nothing returns.
class IdleWork final : public c10d::Work {
 public:
  bool isCompleted() override { return true; }
  bool wait(std::chrono::milliseconds /*timeout*/) override { return true; }
};

// Set while nothing else runs.
std::atomic<bool> aborts_hang{false};
std::atomic<bool> idle{false};
std::atomic<bool> calls_hold_the_driver{false};
std::atomic<bool> connects{false};

class Collectives final : public c10d::Backend {
 public:
  Collectives(int rank, int size, std::string path, std::chrono::milliseconds timeout)
      : c10d::Backend(rank, size),
        path_(std::move(path)),
        options_(c10::make_intrusive<Options>("standin", timeout)) {
    const std::size_t bytes = sizeof(Pipe) * lanes * size * size;
    const int file = ::open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    TORCH_CHECK(::ftruncate(file, static_cast<off_t>(bytes)) == 0, "cannot size ", path_);
    // Never unmapped, as a stream may be using it.
    pipes_ =
        static_cast<Pipe*>(::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
    ::close(file);
  }

  [[nodiscard]] const std::string getBackendName() const override { return "standin"; }  // NOLINT
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  void setTimeout(std::chrono::milliseconds timeout) override { options_->timeout = timeout; }
  void setSequenceNumberForGroup() override {}
  std::uint64_t getSequenceNumberForGroup() override { return 0; }
  [[nodiscard]] bool supportsCoalescing() const override { return true; }
  [[nodiscard]] bool supportsSplitting() const override { return true; }

  void eagerConnectSingleDevice(at::Device /*device*/) override {
    connect(of_collectives, std::nullopt);
    is_eager_ = true;
  }

  /// Not marked, since older torch has no such method to override.
  void registerAbortHook(std::int64_t /*id*/, std::function<void()> hook) {  // NOLINT
    abort_hooks_.push_back(std::move(hook));
  }

  /// What the newer NCCL backend's watchdog does at a network error.
  [[noreturn]] void end_process() {
    for (const auto& hook : abort_hooks_) hook();
    std::abort();
  }

  void abort() override {
    if (!aborts_hang) *aborted_ = true;
    c10::impl::VirtualGuardImpl(device_type).synchronizeDevice(0);
  }

  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& /*store*/,
                                          const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& options) override {
    const auto me = std::ranges::find(ranks, rank_);
    if (me == ranks.end()) return nullptr;
    return c10::make_intrusive<Collectives>(me - ranks.begin(), ranks.size(),
                                            c10::str(path_, "-", c10::Join("-", ranks)),
                                            options->timeout);
  }

  void keep_to(c10::DeviceIndex device) { device_ = device; }

  void startCoalescing() override { coalescing_ = true; }
  Handle endCoalescing() override {
    coalescing_ = false;
    return launch({}, true);
  }

  Handle barrier(const c10d::BarrierOptions& options) override {
    const at::Tensor token = at::empty({1}, at::TensorOptions(device_type));
    reduce_into(Memory::of(token), each_gets(Memory::of(token)), c10d::ReduceOp::MAX);
    Handle work = launch({token}, true, true);
    if (options.asyncOp) return work;
    work->wait();
    return nullptr;
  }

  Handle broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    const Memory data = Memory::of(tensors.at(0));
    for (int peer = 0; peer < size_; ++peer) {
      if (rank_ == options.rootRank && peer != rank_) put(data, peer);
      if (rank_ != peer && peer == options.rootRank) get(data, peer);
    }
    return launch(tensors, options.asyncOp);
  }

  Handle allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    if (idle) return options.asyncOp ? c10::make_intrusive<IdleWork>() : nullptr;
    for (const at::Tensor& tensor : tensors) {
      reduce_into(Memory::of(tensor), each_gets(Memory::of(tensor)), options.reduceOp.op_);
    }
    return launch(tensors, options.asyncOp);
  }

  Handle allreduce_coalesced(Tensors& tensors,
                             const c10d::AllreduceCoalescedOptions& options) override {
    return allreduce(tensors, options);
  }

  Handle allgather(TensorLists& outputs, Tensors& inputs,
                   const c10d::AllgatherOptions& options) override {
    trade(each_gets(Memory::of(inputs.at(0))), listed(outputs.at(0)));
    return launch(outputs[0], options.asyncOp);
  }

  Handle _allgather_base(at::Tensor& output, at::Tensor& input,
                         const c10d::AllgatherOptions& options) override {
    trade(each_gets(Memory::of(input)), cut(Memory::of(output)));
    return launch({output}, options.asyncOp);
  }

  Handle _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                              const c10d::ReduceScatterOptions& options) override {
    reduce_into(Memory::of(output), cut(Memory::of(input)), options.reduceOp.op_);
    return launch({output}, options.asyncOp);
  }

  Handle alltoall(Tensors& outputs, Tensors& inputs,
                  const c10d::AllToAllOptions& options) override {
    trade(listed(inputs), listed(outputs));
    return launch(outputs, options.asyncOp);
  }

  Handle send(Tensors& tensors, int destination, int /*tag*/) override {
    put(Memory::of(tensors.at(0)), destination, connect_for_message(destination));
    return launch(tensors, true);
  }

  Handle recv(Tensors& tensors, int source, int /*tag*/) override {
    get(Memory::of(tensors.at(0)), source, connect_for_message(source));
    return launch(tensors, true);
  }

 private:
  using Blocks = std::vector<Memory>;
  enum Lane : std::uint8_t { of_collectives, of_messages, of_batches, lanes };

  [[nodiscard]] Blocks each_gets(const Memory& data) const {
    Blocks blocks(size_, data);
    return blocks;
  }
  [[nodiscard]] Blocks cut(const Memory& whole) const {
    Blocks blocks;
    const std::size_t each = whole.bytes.size() / size_;
    for (int rank = 0; rank < size_; ++rank) blocks.push_back(whole.part(rank * each, each));
    return blocks;
  }
  static Blocks listed(const Tensors& tensors) { return c10::fmap(tensors, Memory::of); }

  Pipe* pipe(int from, int to, Lane lane) {
    return &pipes_[(((from * size_) + to) * lanes) + lane];
  }

  /// Blocks the calling thread until `only`, or else every rank, does the same.
  void connect(Lane lane, std::optional<int> only) {
    if (!connects || is_eager_) return;
    const auto takes_part = [&](int peer) { return peer == only.value_or(peer); };
    for (int peer = 0; peer < size_; ++peer) {
      if (takes_part(peer)) pipe(rank_, peer, lane)->writer_has_connected = true;
    }
    for (int peer = 0; peer < size_; ++peer) {
      while (takes_part(peer) && !pipe(peer, rank_, lane)->writer_has_connected) {
        TORCH_CHECK(!*aborted_, "the communicator was aborted");
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
    }
  }

  /// Without an eager connection, a batch's messages go by the communicator of the collectives.
  Lane connect_for_message(int peer) {
    if (!connects || is_eager_) return of_messages;
    connect(coalescing_ ? of_collectives : of_messages,
            coalescing_ ? std::nullopt : std::optional(peer));
    return coalescing_ ? of_batches : of_messages;
  }

  void put(const Memory& data, int to, Lane lane = of_collectives) {
    if (lane == of_collectives) connect(lane, std::nullopt);
    next_.transfers.push_back({pipe(rank_, to, lane), true, data});
  }
  void get(const Memory& data, int from, Lane lane = of_collectives) {
    if (lane == of_collectives) connect(lane, std::nullopt);
    next_.transfers.push_back({pipe(from, rank_, lane), false, data});
    next_.outputs.push_back(data);
  }
  void trade(const Blocks& sent, const Blocks& received) {
    for (int peer = 0; peer < size_; ++peer) {
      put(sent.at(peer), peer);
      get(received.at(peer), peer);
    }
  }

  void reduce_into(const Memory& output, const Blocks& sent, c10d::ReduceOp::RedOpType op) {
    const Blocks parts = c10::fmap(sent, [](const Memory& like) { return like.scratch(); });
    trade(sent, parts);
    next_.outputs.push_back(output);
    next_.afterwards.emplace_back([output, parts, op] {
      const at::Tensor all =
          at::stack(c10::fmap(parts, [](const Memory& part) { return part.on_cpu(); }));
      if (op == c10d::ReduceOp::MAX) output.on_cpu().copy_(all.amax(0));
      if (op == c10d::ReduceOp::AVG) output.on_cpu().copy_(all.mean(0));
      if (op == c10d::ReduceOp::SUM) output.on_cpu().copy_(all.sum(0));
    });
  }

  /// An asynchronous call runs on the backend's stream, after the current one's earlier work.
  Handle launch(const Tensors& outputs, bool is_async, bool blocks = false) {
    TORCH_CHECK(!*aborted_, "the communicator was aborted");
    if (coalescing_) return nullptr;
    const c10::impl::VirtualGuardImpl runtime(device_type);
    const c10::Stream current =
        runtime.getStream(outputs.empty() ? runtime.getDevice() : outputs[0].device());
    TORCH_CHECK_VALUE(!device_ || current.device_index() == *device_, "this backend is on device ",
                      static_cast<int>(device_.value_or(0)), ", but the tensor is not");
    const Task task = [kernel = std::exchange(next_, {}), aborted = aborted_] {
      std::shared_lock lock(driver_lock(), std::defer_lock);
      if (calls_hold_the_driver) lock.lock();
      Kernel(kernel).run(*aborted);
    };
    if (!is_async) {
      if (last_ && !is_capturing()) last_->block(current);  // A group's calls never overlap.
      enqueue(current, task);
      if (!is_capturing()) last_.emplace(device_type).record(current);
      return nullptr;
    }
    const c10::Stream own =
        streams_.try_emplace(current.device(), runtime.getNewStream(current.device()))
            .first->second;
    c10::Event earlier(device_type);
    earlier.record(current);
    earlier.block(own);
    if (last_) last_->block(own);
    enqueue(own, task);
    last_.emplace(device_type).record(own);
    return c10::make_intrusive<StreamWork>(own, outputs, blocks);
  }

  std::string path_;
  c10::intrusive_ptr<Options> options_;
  Pipe* pipes_;
  std::shared_ptr<std::atomic<bool>> aborted_ = std::make_shared<std::atomic<bool>>(false);
  std::unordered_map<c10::Device, c10::Stream> streams_;
  std::optional<c10::Event> last_;
  Kernel next_;
  bool coalescing_ = false;
  bool is_eager_ = false;
  std::optional<c10::DeviceIndex> device_;
  std::vector<std::function<void()>> abort_hooks_;
};

Collectives& backend_in(const c10::intrusive_ptr<c10d::ProcessGroup>& group) {
  return dynamic_cast<Collectives&>(*group->getBackend(device_type));
}

void put_backend(const c10::intrusive_ptr<c10d::ProcessGroup>& holder, std::string path,
                 std::int64_t timeout_ms) {
  holder->setBackend(
      device_type, c10d::ProcessGroup::BackendType::CUSTOM,
      c10::make_intrusive<Collectives>(holder->getRank(), holder->getSize(), std::move(path),
                                       std::chrono::milliseconds(timeout_ms)));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(standin, library) {
  library.def("put_backend", put_backend);
  library.def("timeout_of",
              [](const c10::intrusive_ptr<c10d::ProcessGroup>& group) -> std::int64_t {
                return group->getBackend(device_type)->getBackendOptions()->timeout.count();
              });
  library.def("keep_to", [](const c10::intrusive_ptr<c10d::ProcessGroup>& group, std::int64_t to) {
    backend_in(group).keep_to(static_cast<c10::DeviceIndex>(to));
  });
  library.def("end_process", [](const c10::intrusive_ptr<c10d::ProcessGroup>& group) {
    backend_in(group).end_process();
  });
  library.def("connect_like_nccl", [] { connects = true; });
  library.def("let_calls_hold_the_driver", [] { calls_hold_the_driver = true; });
  library.def("do_nothing", [] { idle = true; });
  library.def("let_aborts_hang", [] { aborts_hang = true; });
}

}  // namespace standin
