// Shared buffers, as objects that torch.frombuffer can wrap.
#include "binding.hpp"
#include "group/core.hpp"
#include "instep/shared.hpp"

namespace instep::python {
namespace {

using detail::SharedPool;

struct SharedBytes {
  std::shared_ptr<std::byte> memory;
  std::size_t size;
};

}  // namespace

void bind_host(py::module_& module) {
  py::class_<SharedBytes>(module, "SharedBytes", py::buffer_protocol())
      .def(py::init([](std::size_t size) {
        return SharedBytes{without_gil([&] { return detail::allocate_shared_bytes(size); }), size};
      }))
      .def_buffer([](const SharedBytes& self) {
        return py::buffer_info(reinterpret_cast<std::uint8_t*>(self.memory.get()),
                               static_cast<py::ssize_t>(self.size));
      });
  py::class_<SharedPool>(module, "SharedPool")
      .def(py::init())
      .def("take", [](const SharedPool& self, std::size_t size) {
        return SharedBytes{without_gil([&] { return self.take(size); }), size};
      });
  module.def("pool_of", [](const Group& group) { return detail::Access::core(group).pool(); });
}

}  // namespace instep::python
