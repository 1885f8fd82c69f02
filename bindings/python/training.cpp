// The sum of a step's micro-batches.
#include "binding.hpp"
#include "kernels/kernels.hpp"
#include "training/pairwise_sum.hpp"

namespace instep::python {
namespace {

using detail::PairwiseSum;

void finish_sum(const PairwiseSum& sum, Group& group, const std::vector<py::object>& parts,
                py::handle scratch, py::handle output, std::int64_t tag, std::string label) {
  std::vector<Buffer> own;
  own.reserve(parts.size());
  for (const py::object& part : parts) {
    const View view(part);
    own.push_back(view.buffer().slice(0, view.buffer().count));  // Without the view's shape.
  }
  const View room(scratch);
  const View result(output);
  const CallOptions options = options_for(std::move(label));
  without_gil([&] { sum.finish(group, own, room.buffer(), result.buffer(), tag, options); });
}

py::list handovers_of(const PairwiseSum& sum) {
  py::list all;
  for (const auto& [from, from_part, to, to_part] : sum.handovers()) {
    all.append(py::make_tuple(from, from_part, to, to_part));
  }
  return all;
}

void copy_past_cache(py::handle to, py::handle from) {
  static const kernels::Kernels& fastest = kernels::select("");
  const auto target = View(to).bytes();
  const auto source = ConstView(from).bytes();
  if (target.size() != source.size()) throw py::value_error("the tensors differ in size");
  without_gil([&] { fastest.copy_past_cache(target.data(), source.data(), source.size()); });
}

}  // namespace

void bind_training(py::module_& module) {
  module.def("copy_past_cache", copy_past_cache);
  py::class_<PairwiseSum>(module, "PairwiseSum")
      .def(py::init<const std::vector<std::size_t>&, const std::vector<std::vector<int>>&>())
      .def_property_readonly("handovers", handovers_of)
      .def_property_readonly("kept", &PairwiseSum::kept)
      .def_property_readonly("scratch_slices", &PairwiseSum::scratch_slices)
      .def_property_readonly("part_counts", &PairwiseSum::part_counts)
      .def_property_readonly("last_additions", &PairwiseSum::last_additions)
      .def("additions_after", &PairwiseSum::additions_after)
      .def("finish", finish_sum);
}

}  // namespace instep::python
