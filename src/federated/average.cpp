#include "instep/average.hpp"

#include <cmath>

#include "coordination/values.hpp"
#include "federated/flat.hpp"
#include "group/core.hpp"

namespace instep {
namespace {

void check(const std::vector<Buffer>& tensors, double weight) {
  if (!std::isfinite(weight) || weight < 0) {
    throw std::invalid_argument("weight must be finite and not negative, but is " +
                                std::to_string(weight));
  }
  if (const auto index = detail::flat::find_unfit(tensors, tensors.size()); index && weight > 0) {
    throw std::invalid_argument("tensor " + std::to_string(*index) + " holds NaN or infinity");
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
  const CallOptions labelled = options.with_label("average()");
  std::string layout;
  const detail::Outcome checks = detail::attempt([&] {
    check(tensors, weight);
    layout = layout_of(tensors);
  });
  if (const auto odd = detail::differing(group, checks, layout, labelled); !odd.empty()) {
    const auto all = detail::move_text(group, detail::Operation::all_gather, 0, layout, labelled);
    detail::Access::core(group).fail(
        {.kind = detail::Failure::Kind::mismatch,
         .message = first_difference(all[0], all[static_cast<std::size_t>(odd[0])], odd[0]),
         .ranks = odd});
  }
  detail::flat::average(group, tensors, weight, labelled);
}

}  // namespace instep
