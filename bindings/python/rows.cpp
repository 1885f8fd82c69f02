// Rows by id, and the best of a rank's scores.
#include "binding.hpp"
#include "rows/row_plan.hpp"
#include "rows/selection.hpp"

namespace instep::python {
namespace {

using detail::RowPlan;

RowPlan plan_rows(const Group& group, std::size_t rows, py::handle ids, std::optional<int> root,
                  std::optional<std::size_t> expect, std::string label) {
  RowPlan::Request request{rows, std::nullopt, root, expect};
  std::optional<View> view;
  if (!ids.is_none()) request.ids = view.emplace(ids).as<std::int64_t>();
  const CallOptions options = options_for(std::move(label));
  return without_gil([&] { return RowPlan(group, request, options); });
}

template <auto Move>
void move_rows(RowPlan& plan, py::handle from, py::handle to, std::size_t width) {
  const View source(from);
  const View target(to);
  without_gil([&] { (plan.*Move)(source.buffer(), target.buffer(), width); });
}

template <Score T>
std::size_t select_as(const View& scores, const View& ids, const View& best_scores,
                      const View& best_ids) {
  const auto to_scores = best_scores.as<T>();
  const auto to_ids = best_ids.as<std::int64_t>();
  return without_gil([&, from_scores = scores.as<T>(), from_ids = ids.as<std::int64_t>()] {
    const std::size_t k = std::min(to_scores.size(), to_ids.size());
    std::size_t count = 0;
    for (const auto& [score, id] : detail::select_best<T>(from_scores, from_ids, k)) {
      to_scores[count] = score;
      to_ids[count++] = id;
    }
    return count;
  });
}

std::size_t select_best(py::handle scores, py::handle ids, py::handle best_scores,
                        py::handle best_ids) {
  const View view(scores);
  auto* select = select_as<std::int64_t>;
  if (view.buffer().dtype == DType::float32) select = select_as<float>;
  if (view.buffer().dtype == DType::float64) select = select_as<double>;
  return select(view, View(ids), View(best_scores), View(best_ids));
}

void bind(py::module_& module) {
  py::class_<RowPlan>(module, "RowPlan")
      .def(py::init(&plan_rows))
      .def_property_readonly("count", &RowPlan::count)
      .def("own_places",
           [](const RowPlan& plan, py::handle to) { plan.own_places(View(to).as<std::int64_t>()); })
      .def("gather", move_rows<&RowPlan::gather>)
      .def("pass_back", move_rows<&RowPlan::pass_back>);
  module.def("select_best", select_best);
}

const Binder binder(&bind);

}  // namespace
}  // namespace instep::python
