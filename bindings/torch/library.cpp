// The operators through which Python hands groups in and out. They need no libtorch_python.
#include <torch/library.h>

#include "backend.hpp"
#include "gloo_network.hpp"

namespace instep::adapter {
namespace {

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

std::int64_t hand_over_network(const ProcessGroup& holder) {
  return detail::Access::hand_over(network_of(holder));
}

}  // namespace

TORCH_LIBRARY(instep, library) {
  library.def("install_backend", install_backend);
  library.def("group_of", group_of);
  library.def("set_timeout", set_timeout);
  library.def("await_in_barriers", await_in_barriers);
  library.def("hand_over_network", hand_over_network);
  // Python implements this one, since it has the store. See Backend::split.
  library.def(
      "join(__torch__.torch.classes.c10d.ProcessGroup holder, str name, int[] job_ranks, int "
      "timeout_ms) -> ()");
}

}  // namespace instep::adapter
