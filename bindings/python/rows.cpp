// Rows by id, and the highest scores.
#include "instep/rows.hpp"

#include <algorithm>

#include "binding.hpp"
#include "rows/row_plan.hpp"

namespace instep::python {
namespace {

using detail::RowPlan;

RowPlan plan_rows(const Group& group, std::size_t rows, py::handle ids, std::optional<int> root,
                  std::optional<std::size_t> expect, std::string label) {
  RowPlan::Request request{rows, std::nullopt, root, expect};
  std::optional<ConstView> view;
  if (!ids.is_none()) request.ids = view.emplace(ids).as<std::int64_t>();
  const CallOptions options = options_for(std::move(label));
  return without_gil([&] { return RowPlan(group, request, options); });
}

RowPlan plan_batch(const Group& group, py::handle ids, const std::vector<RowPlan::Runs>& deal,
                   int root, std::optional<std::size_t> expect, std::string label) {
  const ConstView view(ids);
  return {group, view.as<std::int64_t>(), deal, root, expect, options_for(std::move(label))};
}

template <auto Move>
void move_rows(RowPlan& plan, py::handle from, py::handle to, std::size_t width) {
  const ConstView source(from);
  const View target(to);
  without_gil([&] { (plan.*Move)(source.buffer(), target.buffer(), width); });
}

/// Fills the start of `best_scores` and `best_ids`, whose length is k. Returns how much of it.
std::size_t select_top(Group& group, py::handle scores, py::handle ids, py::handle best_scores,
                       py::handle best_ids, std::string label) {
  const ConstView own(scores);
  const auto own_ids = ConstView(ids).as<std::int64_t>();
  const auto to_ids = View(best_ids).as<std::int64_t>();
  const CallOptions options = options_for(std::move(label));
  const auto select = [&]<Score T>(T) {
    const auto to_scores = View(best_scores).as<T>();
    return without_gil([&, own_scores = own.as<T>()] {
      const std::size_t k = std::min(to_scores.size(), to_ids.size());
      const auto best = top_k(group, own_scores, own_ids, k, options);
      std::ranges::transform(best, to_scores.begin(), &Scored<T>::score);
      std::ranges::transform(best, to_ids.begin(), &Scored<T>::id);
      return best.size();
    });
  };
  if (own.buffer().dtype == DType::float32) return select(float{});
  return own.buffer().dtype == DType::float64 ? select(double{}) : select(std::int64_t{});
}

}  // namespace

void bind_rows(py::module_& module) {
  py::class_<RowPlan>(module, "RowPlan")
      .def(py::init(&plan_rows))
      .def_static("of_batch", &plan_batch)
      .def_property_readonly("count", &RowPlan::count)
      .def_property_readonly("counts", &RowPlan::counts)
      .def_property_readonly("is_by_id", &RowPlan::is_by_id)
      .def("sources",
           [](const RowPlan& plan, py::handle to) { plan.sources(View(to).as<std::int64_t>()); })
      .def("gather", move_rows<&RowPlan::gather>)
      .def("pass_back", move_rows<&RowPlan::pass_back>);
  module.def("top_k", select_top);
}

}  // namespace instep::python
