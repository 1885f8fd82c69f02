// Two pretend GPUs in host memory, with streams, events and graphs. Arithmetic runs on the CPU.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/native_batch_norm.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <condition_variable>
#include <deque>
#include <thread>

#include "streams.hpp"

namespace standin {
namespace {

constexpr c10::DeviceIndex device_count = 2;

class Queue {
 public:
  /// They are never destroyed, so that a stuck one does not hold up the exit.
  static Queue& of(const c10::Stream& stream) {
    const std::scoped_lock lock(table_mutex());
    Queue*& queue = table()[stream];
    if (queue == nullptr) queue = new Queue;
    return *queue;
  }

  static void await_all() {
    std::unique_lock lock(table_mutex());
    const auto queues = table();
    lock.unlock();
    for (const auto& [stream, queue] : queues) queue->await(queue->mark());
  }

  void push(Task task) {
    const std::scoped_lock lock(mutex_);
    tasks_.push_back(std::move(task));
    if (++pushed_ == 1) std::thread([this] { serve(); }).detach();
    changed_.notify_all();
  }

  std::uint64_t mark() {
    const std::scoped_lock lock(mutex_);
    return pushed_;
  }

  bool has_passed(std::uint64_t mark) {
    const std::scoped_lock lock(mutex_);
    return done_ >= mark;
  }

  void await(std::uint64_t mark) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return done_ >= mark; });
  }

 private:
  static std::mutex& table_mutex() {
    static auto* const mutex = new std::mutex;
    return *mutex;
  }

  static std::unordered_map<c10::Stream, Queue*>& table() {
    static auto* const queues = new std::unordered_map<c10::Stream, Queue*>;
    return *queues;
  }

  [[noreturn]] void serve() {
    for (std::unique_lock lock(mutex_);; ++done_, changed_.notify_all()) {
      changed_.wait(lock, [&] { return !tasks_.empty(); });
      const Task task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      task();
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Task> tasks_;
  std::uint64_t pushed_ = 0;
  std::uint64_t done_ = 0;
};

// Tests set these while nothing else runs, so the default ordering serves.
std::atomic<bool> capturing{false};
std::atomic<bool> capture_spoilt{false};
std::atomic<std::int64_t> allocations_left{-1};

std::vector<std::vector<Task>>& graphs() {
  static auto* const all = new std::vector<std::vector<Task>>;
  return *all;
}

struct Mark {
  Queue* queue;
  std::uint64_t place;
};

thread_local c10::DeviceIndex current_device = 0;
thread_local std::array<c10::StreamId, device_count> current_streams{};

class Runtime final : public c10::impl::DeviceGuardImplInterface {
 public:
  using Device = c10::Device;
  using Stream = c10::Stream;

  [[nodiscard]] c10::DeviceType type() const override { return device_type; }
  [[nodiscard]] c10::DeviceIndex deviceCount() const noexcept override { return device_count; }
  [[nodiscard]] Device getDevice() const override { return {device_type, current_device}; }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override { current_device = index(device); }
  [[nodiscard]] Device exchangeDevice(Device device) const override {
    return {device_type, std::exchange(current_device, index(device))};
  }

  [[nodiscard]] Stream getStream(Device device) const override {
    return stream(device, current_streams.at(index(device)));
  }
  [[nodiscard]] Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  [[nodiscard]] Stream getNewStream(Device device, int /*priority*/) const override {
    static std::atomic<c10::StreamId> made{0};
    return stream(device, ++made);
  }
  [[nodiscard]] Stream getStreamFromGlobalPool(Device device, bool /*urgent*/) const override {
    static std::atomic<c10::StreamId> taken{0};
    return stream(device, -1 - (taken++ % 8));
  }
  [[nodiscard]] Stream exchangeStream(Stream next) const override {
    return stream(next.device(), std::exchange(current_streams.at(next.device_index()), next.id()));
  }
  [[nodiscard]] bool queryStream(const Stream& on) const override {
    return Queue::of(on).has_passed(Queue::of(on).mark());
  }
  void synchronizeStream(const Stream& on) const override {
    Queue::of(on).await(Queue::of(on).mark());
  }
  void synchronizeDevice(c10::DeviceIndex /*device*/) const override { Queue::await_all(); }

  void record(void** event, const Stream& on, c10::DeviceIndex /*device*/,
              c10::EventFlag /*flag*/) const override {
    if (capturing) capture_spoilt = true;
    if (*event == nullptr) *event = new Mark;
    *static_cast<Mark*>(*event) = {&Queue::of(on), Queue::of(on).mark()};
  }
  void destroyEvent(void* event, c10::DeviceIndex /*device*/) const noexcept override {
    delete static_cast<Mark*>(event);
  }
  void block(void* event, const Stream& on) const override {
    if (event == nullptr) return;
    enqueue(on, [mark = *static_cast<Mark*>(event)] { mark.queue->await(mark.place); });
  }
  bool queryEvent(void* event) const override {
    if (capturing) capture_spoilt = true;
    const std::scoped_lock lock(driver_lock());
    const auto* const mark = static_cast<Mark*>(event);
    return mark == nullptr || mark->queue->has_passed(mark->place);
  }
  void synchronizeEvent(void* event) const override {
    if (const auto* const mark = static_cast<Mark*>(event)) mark->queue->await(mark->place);
  }

 private:
  static c10::DeviceIndex index(Device device) {
    return device.has_index() ? device.index() : current_device;
  }
  static Stream stream(Device device, c10::StreamId id) {
    return Stream(Stream::UNSAFE, {device_type, index(device)}, id);
  }
};

using Block = std::shared_ptr<void>;

Block new_block(std::size_t bytes) {
  return {::operator new(bytes), [](void* first) { ::operator delete(first); }};
}

class Heap final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    if (allocations_left >= 0) {
      TORCH_CHECK_WITH(OutOfMemoryError, allocations_left-- != 0, "the stand-in is out of memory");
    }
    auto* const block = new Block(new_block(bytes));
    return {block->get(), block, [](void* owner) { delete static_cast<Block*>(owner); },
            Runtime().getDevice()};
  }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }
};

Heap& heap() {
  static auto* const instance = new Heap;
  return *instance;
}

void await_stream_of(c10::Device device) {
  if (device.type() == device_type) Runtime().synchronizeStream(Runtime().getStream(device));
}

void reallocate(const c10::Storage& storage, std::size_t bytes) {
  const c10::DeviceGuard selected(storage.device());
  c10::DataPtr fresh = heap().allocate(bytes);
  if (const std::size_t kept = std::min(bytes, storage.nbytes())) {
    await_stream_of(storage.device());
    std::memcpy(fresh.get(), storage.data(), kept);
  }
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(bytes);
}

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  [[nodiscard]] bool isBuilt() const override { return true; }
  [[nodiscard]] bool isAvailable() const override { return true; }
  [[nodiscard]] bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override { return true; }
  [[nodiscard]] at::Allocator* getPinnedMemoryAllocator() const override {
    return c10::GetCPUAllocator();
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, std::size_t bytes) const override {
    reallocate(storage, bytes);
  }
};

using Optional = std::optional<at::Tensor>;
using Type = std::optional<at::ScalarType>;
using Layout = std::optional<at::Layout>;
using Place = std::optional<at::Device>;
using Format = std::optional<at::MemoryFormat>;
constexpr c10::DispatchKeySet own_keys(c10::DispatchKey::PrivateUse1);

at::Tensor make_empty(at::IntArrayRef sizes, Type type, Layout /*layout*/, Place place,
                      std::optional<bool> /*pinned*/, Format format) {
  const c10::OptionalDeviceGuard selected(place);
  return at::detail::empty_generic(sizes, &heap(), own_keys, c10::dtype_or_default(type), format);
}

at::Tensor make_strided(at::IntArrayRef sizes, at::IntArrayRef strides, Type type,
                        Layout /*layout*/, Place place, std::optional<bool> /*pinned*/) {
  const c10::OptionalDeviceGuard selected(place);
  return at::detail::empty_strided_generic(sizes, strides, &heap(), own_keys,
                                           c10::dtype_or_default(type));
}

/// Once the current stream has finished with it, as for any blocking copy.
at::Tensor view_on_cpu(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  await_stream_of(tensor.device());
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.scalar_type());
}

at::Tensor copy_between(const at::Tensor& from, const at::Tensor& to, bool /*non_blocking*/) {
  view_on_cpu(to).copy_(view_on_cpu(from));
  return to;
}

const at::Tensor& set_size(const at::Tensor& tensor, at::IntArrayRef sizes, Format /*format*/) {
  if (tensor.sizes() != sizes) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  const std::size_t needed =
      at::detail::computeStorageNbytes(sizes, tensor.strides(), tensor.itemsize(),
                                       static_cast<std::size_t>(tensor.storage_offset()));
  if (needed > tensor.storage().nbytes()) reallocate(tensor.storage(), needed);
  return tensor;  // NOLINT(bugprone-return-const-ref-from-parameter): resize_'s signature.
}

at::Tensor resize_and_copy(const at::Tensor& from, const at::Tensor& to) {
  return copy_between(from, set_size(to, from.sizes(), {}), false);
}

at::Scalar read_scalar(const at::Tensor& tensor) { return view_on_cpu(tensor).item(); }

/// torch's fallback would lose the running statistics, whose change the schema does not declare.
std::tuple<at::Tensor, at::Tensor, at::Tensor> normalise(const at::Tensor& input,
                                                         const Optional& weight,
                                                         const Optional& bias, const Optional& mean,
                                                         const Optional& variance, bool training,
                                                         double momentum, double epsilon) {
  const auto view = [](const Optional& each) {
    return each && each->defined() ? view_on_cpu(*each) : at::Tensor();
  };
  const auto [output, used_mean, used_scale] =
      at::native_batch_norm(view_on_cpu(input), view(weight), view(bias), view(mean),
                            view(variance), training, momentum, epsilon);
  return {output.to(input.device()), used_mean.to(input.device()), used_scale.to(input.device())};
}

/// Like CUDA, it refuses to mix devices, except for a scalar or the indices on the CPU.
void compute(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  std::optional<c10::Device> seen;
  for (const c10::IValue& value : torch::jit::last(*stack, op.schema().arguments().size())) {
    if (!value.isTensor() || !value.toTensor().defined()) continue;
    const at::Tensor& tensor = value.toTensor();
    if (tensor.is_cpu() && tensor.dim() == 0) continue;
    TORCH_CHECK(seen.value_or(tensor.device()) == tensor.device(), op.schema().name(),
                " got tensors on ", seen.value(), " and ", tensor.device());
    seen = tensor.device();
  }
  at::native::cpu_fallback(op, stack);
}

void change_view(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

void keep_busy(double seconds) {
  enqueue(Runtime().getStream(Runtime().getDevice()),
          [seconds] { std::this_thread::sleep_for(std::chrono::duration<double>(seconds)); });
}

void begin_capture() {
  graphs().emplace_back();
  capture_spoilt = false;
  capturing = true;
}

std::int64_t end_capture() {
  capturing = false;
  TORCH_CHECK(!capture_spoilt, "an event was recorded or queried during the capture");
  return std::ssize(graphs()) - 1;
}

void replay(std::int64_t graph) {
  for (const Task& task : graphs().at(static_cast<std::size_t>(graph))) {
    enqueue(Runtime().getStream(Runtime().getDevice()), task);
  }
}

void install() {
  static const Runtime* const runtime = new Runtime;
  const c10::impl::DeviceGuardImplRegistrar registrar(device_type, runtime);
  c10::SetAllocator(device_type, &heap());
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

}  // namespace

void enqueue(const c10::Stream& stream, Task task) {
  if (capturing) return graphs().back().push_back(std::move(task));
  Queue::of(stream).push(std::move(task));
}

bool is_capturing() { return capturing; }

std::shared_mutex& driver_lock() {
  static auto* const lock = new std::shared_mutex;
  return *lock;
}

Memory Memory::of(const at::Tensor& tensor) {
  TORCH_CHECK_VALUE(tensor.is_non_overlapping_and_dense(), "tensors must be dense");
  return {*static_cast<Block*>(tensor.storage().data_ptr().get_context()),
          {static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()},
          tensor.scalar_type()};
}

Memory Memory::scratch() const {
  const Block fresh = new_block(bytes.size());
  return {fresh, {static_cast<std::byte*>(fresh.get()), bytes.size()}, dtype};
}

at::Tensor Memory::on_cpu() const {
  return at::from_blob(bytes.data(),
                       {static_cast<std::int64_t>(bytes.size() / at::elementSize(dtype))}, dtype);
}

TORCH_LIBRARY(standin, library) {
  library.def("install", install);
  library.def("keep_busy", keep_busy);
  library.def("begin_capture", begin_capture);
  library.def("end_capture", end_capture);
  library.def("replay", replay);
  library.def("current_device", []() -> std::int64_t { return current_device; });
  library.def("fail_allocation", [](std::int64_t after) { allocations_left = after; });
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", make_empty);
  library.impl("empty_strided", make_strided);
  library.impl("resize_", set_size);
  library.impl("_copy_from", copy_between);
  library.impl("_copy_from_and_resize", resize_and_copy);
  library.impl("_local_scalar_dense", read_scalar);
  library.impl("native_batch_norm", normalise);
  library.impl("record_stream", [](at::Tensor& /*tensor*/, c10::Stream /*stream*/) {});
  for (const char* name :
       {"view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex",
        "set_.source_Tensor", "set_.source_Storage", "set_.source_Storage_storage_offset"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<change_view>());
  }
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<compute>());
}

TORCH_LIBRARY_IMPL(_, AutogradPrivateUse1, library) {
  // Newer torch brings one.
  if (c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(
          c10::DispatchKey::AutogradPrivateUse1)) {
    return;
  }
  library.fallback(torch::CppFunction::makeFallthrough());
}

}  // namespace standin
