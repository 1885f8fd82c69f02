#include "instep/rows.hpp"

#include <algorithm>

#include "coordination/segments.hpp"
#include "rows/row_plan.hpp"
#include "rows/selection.hpp"

namespace instep::detail {
namespace {

/// Runs a rank's own checks. If they pass everywhere, the ranks' `terms` must be the same.
template <class Check>
void check_together(Group& group, const std::string& name, const std::string& terms,
                    const CallOptions& options, Check check) {
  std::exception_ptr error;
  std::string reason;
  try {
    check();
  } catch (const std::exception& thrown) {
    error = std::current_exception();
    reason = thrown.what();
  }
  const auto reasons = move_bytes(group, {Operation::all_gather, 0, options}, {reason});
  if (error) std::rethrow_exception(error);
  std::vector<int> failed;
  for (std::size_t rank = 0; rank < reasons.size(); ++rank) {
    if (reasons[rank].empty()) continue;
    if (failed.empty()) reason = reasons[rank];
    failed.push_back(static_cast<int>(rank));
  }
  if (!failed.empty()) {
    throw RemoteError(
        "rank " + std::to_string(failed.front()) + " failed in " + name + "(): " + reason, failed);
  }
  group.barrier(options.with_label(name + "(" + terms + ")"));
}

CallOptions named(const CallOptions& options, const std::string& name) {
  return options.label.empty() ? options.with_label(name + "()") : options;
}

template <class T>
std::string text_of(const std::optional<T>& number) {
  return number ? std::to_string(*number) : "none";
}

void check_rows(std::size_t elements, const RowOptions& how, int ranks) {
  if (how.width == 0 || elements % how.width != 0) {
    throw std::invalid_argument(std::to_string(elements) + " elements do not make rows of width " +
                                std::to_string(how.width));
  }
  if (how.ids && how.ids->size() != elements / how.width) {
    throw std::invalid_argument("there are " + std::to_string(elements / how.width) +
                                " rows, but " + std::to_string(how.ids->size()) + " ids");
  }
  if (how.root && (*how.root < 0 || *how.root >= ranks)) {
    throw std::invalid_argument("root " + text_of(how.root) + " is not a rank of this group of " +
                                std::to_string(ranks));
  }
}

}  // namespace

void gather_rows(Group& group, ConstBuffer rows, std::size_t element_bytes, const RowOptions& how,
                 const std::function<Buffer(std::size_t)>& room, const CallOptions& options) {
  const CallOptions labelled = named(options, "gather_rows");
  const std::size_t row_bytes = how.width * element_bytes;
  const std::size_t width = row_bytes / size_of(rows.dtype);
  const std::string terms = std::string(name_of(rows.dtype)) + "[*, " + std::to_string(width) +
                            "], root=" + text_of(how.root) + ", expect=" + text_of(how.expect);
  check_together(group, "gather_rows", terms, labelled,
                 [&] { check_rows(rows.bytes() / element_bytes, how, group.size()); });
  RowPlan plan(group, {rows.bytes() / row_bytes, how.ids, how.root, how.expect}, labelled);
  plan.gather(rows, room(plan.count() * row_bytes), width);
}

template <Score T>
std::vector<Scored<T>> top_k(Group& group, std::span<const T> scores,
                             std::span<const std::int64_t> ids, std::size_t k,
                             const CallOptions& options) {
  const CallOptions labelled = named(options, "top_k");
  std::vector<Scored<T>> own;
  check_together(group, "top_k", std::string(name_of(dtype_of<T>())) + ", k=" + std::to_string(k),
                 labelled, [&] { own = select_best(scores, ids, k); });
  std::vector<T> all_scores;
  std::vector<std::int64_t> all_ids;
  for (const auto& entries : group.all_gather(std::span(own), labelled)) {
    for (const auto& [score, id] : entries) {
      all_scores.push_back(score);
      all_ids.push_back(id);
    }
  }
  return select_best<T>(all_scores, all_ids, k);
}

template std::vector<Scored<float>> top_k(Group&, std::span<const float>,
                                          std::span<const std::int64_t>, std::size_t,
                                          const CallOptions&);
template std::vector<Scored<double>> top_k(Group&, std::span<const double>,
                                           std::span<const std::int64_t>, std::size_t,
                                           const CallOptions&);
template std::vector<Scored<std::int64_t>> top_k(Group&, std::span<const std::int64_t>,
                                                 std::span<const std::int64_t>, std::size_t,
                                                 const CallOptions&);

}  // namespace instep::detail
