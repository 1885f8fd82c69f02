// Scoring and selection for instep.active.
#include "active/acquisition.hpp"
#include "active/diverse.hpp"
#include "active/herding.hpp"
#include "binding.hpp"

namespace instep::python {
namespace {

std::size_t classes_of(py::handle logits) { return logits.attr("size")(-1).cast<std::size_t>(); }

/// `logits` has the shape (samples, positions, passes, classes).
void score_uncertainty(const std::string& name, py::handle logits, py::handle scores) {
  without_gil([&, input = ConstView(logits).as<double>(), classes = classes_of(logits),
               passes = logits.attr("size")(-2).cast<std::size_t>(),
               output = View(scores).as<double>()] {
    detail::score_uncertainty(name, input, passes, classes, output);
  });
}

void score_randomly(std::uint64_t seed, std::uint64_t round, py::handle ids, py::handle scores) {
  detail::score_randomly({seed, round}, ConstView(ids).as<std::int64_t>(),
                         View(scores).as<double>());
}

void logit_gradients(py::handle logits, py::handle gradients) {
  without_gil(
      [input = ConstView(logits).as<double>(), classes = classes_of(logits),
       output = View(gradients).as<float>()] { detail::logit_gradients(input, classes, output); });
}

/// Keeps the tensors that `candidates` points into.
struct HeldCandidates {
  HeldCandidates(py::handle id_tensor, py::handle row_tensor)
      : ids(id_tensor),
        rows(row_tensor),
        candidates{ids.as<std::int64_t>(), rows.as<float>(),
                   row_tensor.attr("size")(1).cast<std::size_t>()} {}

  ConstView ids;
  ConstView rows;
  detail::Candidates candidates;
};

std::vector<std::int64_t> pick_coreset(Group& group, py::handle ids, py::handle rows,
                                       py::handle centres, std::size_t count, std::string label) {
  const HeldCandidates held(ids, rows);
  const ConstView first(centres);
  const auto first_rows = first.as<float>();
  const CallOptions options = options_for(std::move(label));
  return without_gil(
      [&] { return detail::pick_coreset(group, held.candidates, first_rows, count, options); });
}

std::vector<std::int64_t> pick_badge(Group& group, py::handle ids, py::handle rows,
                                     std::size_t classes, std::size_t count, std::uint64_t seed,
                                     std::uint64_t round, std::string label) {
  const HeldCandidates held(ids, rows);
  const CallOptions options = options_for(std::move(label));
  return without_gil([&] {
    return detail::pick_badge(group, held.candidates, classes, count, {seed, round}, options);
  });
}

std::vector<std::size_t> pick_by_herding(py::handle squares, py::handle nearest, py::handle weights,
                                         std::size_t count) {
  return without_gil([between = View(squares).as<double>(), reach = ConstView(nearest).as<double>(),
                      worth = ConstView(weights).as<double>(),
                      count] { return detail::pick_by_herding(between, reach, worth, count); });
}

}  // namespace

void bind_active(py::module_& module) {
  module.def("score_uncertainty", &score_uncertainty);
  module.def("score_randomly", &score_randomly);
  module.def("logit_gradients", &logit_gradients);
  module.def("pick_coreset", &pick_coreset);
  module.def("pick_badge", &pick_badge);
  module.def("pick_by_herding", &pick_by_herding);
}

}  // namespace instep::python
