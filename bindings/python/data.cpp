// Shares, sample orders and the state of assemble(). Lists of indices return as int64 bytes.
#include "binding.hpp"
#include "data/assembly.hpp"
#include "data/sample_order.hpp"

namespace instep::python {
namespace {

using detail::Assembly;

template <auto Function>
py::bytearray from_tensor(py::handle tensor, int size) {
  const ConstView view(tensor);
  const auto indices = without_gil([&] { return Function(view.as<std::int64_t>(), size); });
  return {reinterpret_cast<const char*>(indices.data()), std::span(indices).size_bytes()};
}

void bind_assembly(const py::module_& module) {
  py::class_<Assembly>(module, "Assembly")
      .def(py::init<std::size_t>())
      .def("add_volume", &Assembly::add_volume)
      .def("offer",
           [](Assembly& self, std::size_t rank, std::size_t volume, std::int64_t index) {
             return static_cast<int>(self.offer(rank, volume, index));
           })
      .def("finish", &Assembly::finish)
      .def("order", &Assembly::order)
      .def("gaps", [](const Assembly& self) {
        py::list gaps;
        for (const auto& gap : self.gaps())
          gaps.append(py::make_tuple(gap.volume, gap.first, gap.count));
        return gaps;
      });
}

}  // namespace

void bind_data(py::module_& module) {
  module.def("even_share", detail::even_share);
  module.def("shuffle", [](py::handle order, std::uint64_t seed, std::uint64_t epoch) {
    const View view(order);
    without_gil([&, indices = view.as<std::int64_t>()] { detail::shuffle(indices, seed, epoch); });
  });
  module.def("ranks_by_key", from_tensor<detail::ranks_by_key>);
  module.def("interleaved", from_tensor<detail::interleaved>);
  bind_assembly(module);
}

}  // namespace instep::python
