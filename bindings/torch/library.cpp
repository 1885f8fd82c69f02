// The operators through which Python hands groups in and out. They need no libtorch_python.
#include <ATen/ops/from_blob.h>
#include <torch/library.h>

#include "backend.hpp"

namespace instep::adapter {
namespace {

/// Another backend's sends and receives, in practice Gloo's.
class BackendNetwork final : public detail::Network {
 public:
  explicit BackendNetwork(c10::intrusive_ptr<c10d::Backend> backend)
      : backend_(std::move(backend)) {}

  Finish start_send(std::span<std::byte> data, int peer, int lane) override {
    auto tensors = as_tensors(data);
    return finish_of(backend_->send(tensors, peer, lane));
  }

  Finish start_receive(std::span<std::byte> data, int peer, int lane) override {
    auto tensors = as_tensors(data);
    return finish_of(backend_->recv(tensors, peer, lane));
  }

 private:
  static std::vector<at::Tensor> as_tensors(std::span<std::byte> data) {
    return {at::from_blob(data.data(), {std::ssize(data)}, at::TensorOptions(at::kByte))};
  }

  /// Gloo's timeout would close its connections; instep's own wait loop decides when to give up.
  static Finish finish_of(c10::intrusive_ptr<c10d::Work> work) {
    return [work = std::move(work)] { work->wait(std::chrono::years(10)); };
  }

  c10::intrusive_ptr<c10d::Backend> backend_;
};

/// Null if another backend carries the process group's CPU tensors.
c10::intrusive_ptr<Backend> backend_of(const ProcessGroup& holder) {
  return c10::dynamic_intrusive_pointer_cast<Backend>(holder->getBackend(c10::DeviceType::CPU));
}

/// An operator cannot return a backend, but it can put one into a process group.
void install_backend(const ProcessGroup& holder, std::int64_t group, std::int64_t timeout_ms) {
  holder->setBackend(
      c10::DeviceType::CPU, c10d::ProcessGroup::BackendType::CUSTOM,
      c10::make_intrusive<Backend>(detail::Access::group_with(group), Timeout(timeout_ms)));
}

std::optional<std::int64_t> group_of(const ProcessGroup& holder) {
  const auto backend = backend_of(holder);
  return backend ? std::optional(detail::Access::handle_of(backend->group())) : std::nullopt;
}

void set_timeout(const ProcessGroup& holder, std::int64_t timeout_ms) {
  holder->getBackend(c10::DeviceType::CPU)->setTimeout(Timeout(timeout_ms));
}

void await_in_barriers(const ProcessGroup& holder, c10::Device device) {
  backend_of(holder)->await_in_barriers(device.type());
}

void attach_network(const ProcessGroup& holder, std::int64_t group) {
  detail::Access::attach(
      detail::Access::group_with(group),
      std::make_shared<BackendNetwork>(holder->getBackend(c10::DeviceType::CPU)));
}

}  // namespace

TORCH_LIBRARY(instep, library) {
  library.def("install_backend", install_backend);
  library.def("group_of", group_of);
  library.def("set_timeout", set_timeout);
  library.def("await_in_barriers", await_in_barriers);
  library.def("attach_network", attach_network);
  // Python implements this one, since it has the means to connect Gloo. See Backend::split.
  library.def(
      "join(__torch__.torch.classes.c10d.ProcessGroup holder, str name, int[] job_ranks, int "
      "timeout_ms) -> ()");
}

}  // namespace instep::adapter
