// Shares, sample orders, volumes and windows. Lists of indices return as int64 bytes.
#include "binding.hpp"
#include "data/assembly.hpp"
#include "data/sample_order.hpp"
#include "data/sketches.hpp"
#include "data/windows.hpp"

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

/// Calls `action` with a zero of the tensor's type, which is float or double.
template <class Action>
auto with_real_type(const ConstView& view, Action action) {
  return view.buffer().dtype == dtype_of<double>() ? action(0.0) : action(0.0F);
}

detail::Sketch sketch_of(py::handle tensor, float tolerance) {
  const ConstView view(tensor);
  if (tolerance == 0) return without_gil([&] { return detail::Sketch(view.bytes()); });
  return with_real_type(view, [&]<class T>(T) {
    return without_gil([&, values = view.as<T>()] { return detail::Sketch(values, tolerance); });
  });
}

void bind_sketches(const py::module_& module) {
  using detail::Sketches;
  py::class_<Sketches>(module, "Sketches")
      .def(py::init())
      .def("agrees_with_first", [](Sketches& self, std::size_t volume, std::int64_t index,
                                   py::handle tensor, float tolerance) {
        return self.agrees_with_first(volume, index, sketch_of(tensor, tolerance));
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
  module.def("window_starts", detail::window_starts);
  bind_assembly(module);
  bind_sketches(module);
}

}  // namespace instep::python
