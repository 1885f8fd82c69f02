// Scoring and selection for instep.active.
#include <map>

#include "active/acquisition.hpp"
#include "active/diverse.hpp"
#include "binding.hpp"

namespace instep::python {
namespace {

using Logits = std::span<const double>;

/// Calls `action(index, row)` for each of the `count` equal rows of `logits`.
template <class Action>
void for_each_row(Logits logits, std::size_t count, Action action) {
  if (count == 0) return;
  if (logits.empty() || logits.size() % count != 0) {
    throw py::value_error("there must be one row of logits for each sample");
  }
  const std::size_t width = logits.size() / count;
  without_gil([&] {
    for (std::size_t i = 0; i < count; ++i) action(i, logits.subspan(i * width, width));
  });
}

void score_uncertainty(const std::string& name, py::handle logits, py::handle scores) {
  const std::map<std::string, double (*)(Logits)> measures{
      {"least_confidence", detail::least_confidence},
      {"margin", detail::margin},
      {"entropy", detail::entropy}};
  const View input(logits);
  const View output(scores);
  const auto results = output.as<double>();
  const auto classes = logits.attr("size")(-1).cast<std::size_t>();
  const auto measure = name == "bald" ? nullptr : measures.at(name);
  for_each_row(input.as<double>(), results.size(), [&](std::size_t i, Logits row) {
    results[i] = measure != nullptr ? measure(row) : detail::bald(row, classes);
  });
}

void score_randomly(std::uint64_t seed, std::uint64_t round, py::handle ids, py::handle scores) {
  const View input(ids);
  const View output(scores);
  const auto samples = input.as<std::int64_t>();
  const auto results = output.as<double>();
  if (samples.size() != results.size()) throw py::value_error("each id needs one score");
  const detail::Draws draws(seed, round);
  for (std::size_t i = 0; i < samples.size(); ++i) results[i] = draws.uniform(samples[i]);
}

void logit_gradients(py::handle logits, py::handle gradients) {
  const View input(logits);
  const View output(gradients);
  const auto results = output.as<float>();
  if (results.size() != input.as<double>().size()) throw py::value_error("the shapes differ");
  for_each_row(input.as<double>(), py::len(logits), [&](std::size_t i, Logits row) {
    detail::logit_gradient(row, results.subspan(i * row.size(), row.size()));
  });
}

/// Keeps the tensors that `candidates` points into.
struct HeldCandidates {
  HeldCandidates(py::handle id_tensor, py::handle row_tensor)
      : ids(id_tensor),
        rows(row_tensor),
        candidates{ids.as<std::int64_t>(), rows.as<float>(),
                   row_tensor.attr("size")(1).cast<std::size_t>()} {}

  View ids;
  View rows;
  detail::Candidates candidates;
};

std::vector<std::int64_t> pick_coreset(Group& group, py::handle ids, py::handle rows,
                                       py::handle centres, std::size_t count, std::string label) {
  const HeldCandidates held(ids, rows);
  const View first(centres);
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

void bind(py::module_& module) {
  module.def("score_uncertainty", &score_uncertainty);
  module.def("score_randomly", &score_randomly);
  module.def("logit_gradients", &logit_gradients);
  module.def("pick_coreset", &pick_coreset);
  module.def("pick_badge", &pick_badge);
}

const Binder binder(&bind);

}  // namespace
}  // namespace instep::python
