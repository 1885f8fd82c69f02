#include "instep/average.hpp"

#include <cmath>

#include "coordination/segments.hpp"
#include "federated/flat.hpp"
#include "group/core.hpp"

namespace instep {
namespace {

/// What is wrong with this rank's arguments, if anything.
std::string fault_of(const std::vector<Buffer>& tensors, double weight) {
  if (!std::isfinite(weight) || weight < 0) {
    return "weight must be finite and not negative, but is " + std::to_string(weight);
  }
  try {
    const auto index = detail::flat::find_nan(tensors);
    detail::flat::length(tensors);
    return index && weight > 0 ? "tensor " + std::to_string(*index) + " holds NaN" : "";
  } catch (const std::invalid_argument& error) {
    return error.what();
  }
}

/// A line for each tensor.
std::string layout_of(const std::vector<Buffer>& tensors) {
  std::string layout;
  for (const Buffer& tensor : tensors) {
    std::string shape;
    for (const std::int64_t extent : tensor.shape) {
      shape += (shape.empty() ? "" : ", ") + std::to_string(extent);
    }
    if (shape.empty()) shape = std::to_string(tensor.count);
    layout += std::string(name_of(tensor.dtype)) + "[" + shape + "]\n";
  }
  return layout;
}

std::string first_difference(std::string_view ours, std::string_view theirs, int rank) {
  const auto take_line = [](std::string_view& text) {
    if (text.empty()) return std::string("missing");
    const std::string line(text.substr(0, text.find('\n')));
    text.remove_prefix(line.size() + 1);
    return line;
  };
  int index = -1;
  std::string left;
  std::string right;
  for (; left == right; ++index) {
    left = take_line(ours);
    right = take_line(theirs);
  }
  return "ranks disagree in average(): tensor " + std::to_string(index) + " is " + left +
         " on rank 0, but " + right + " on rank " + std::to_string(rank);
}

}  // namespace

void average(Group& group, const std::vector<Buffer>& tensors, double weight,
             const CallOptions& options) {
  const detail::Route route{detail::Operation::all_gather, 0, options.with_label("average()")};
  const std::string fault = fault_of(tensors, weight);
  const double declared = fault.empty() ? weight : -1;
  std::vector<double> weights(static_cast<std::size_t>(group.size()));
  group.all_gather(std::span(&declared, 1), std::span(weights), route.options);
  const std::vector<std::string> texts =
      detail::move_bytes(group, route, {fault.empty() ? layout_of(tensors) : fault});
  if (!fault.empty()) throw std::invalid_argument(fault);

  double total = 0;
  std::vector<int> failed;
  std::vector<int> odd;
  for (std::size_t rank = 0; rank < weights.size(); ++rank) {
    if (weights[rank] < 0) failed.push_back(static_cast<int>(rank));
    if (texts[rank] != texts[0]) odd.push_back(static_cast<int>(rank));
    total += weights[rank];
  }
  const auto text_of = [&](int rank) { return texts[static_cast<std::size_t>(rank)]; };
  if (!failed.empty()) {
    throw RemoteError(
        "rank " + std::to_string(failed[0]) + " failed in average(): " + text_of(failed[0]),
        failed);
  }
  if (!odd.empty()) {
    detail::Access::core(group).fail(
        {.kind = detail::Failure::Kind::mismatch,
         .message = first_difference(texts[0], text_of(odd[0]), odd[0]),
         .ranks = odd});
  }
  if (total == 0) throw std::invalid_argument("every rank's weight is 0, so there is no average");
  detail::flat::average(group, tensors, weight, total, route.options);
}

}  // namespace instep
