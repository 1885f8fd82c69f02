#include "instep/rows.hpp"

#include <algorithm>

#include "coordination/agree.hpp"
#include "rows/row_plan.hpp"
#include "rows/selection.hpp"

namespace instep::detail {
namespace {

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
  RowPlan::Request request{0, how.ids, how.root, how.expect};
  const Outcome checks = attempt([&] {
    check_rows(rows.bytes() / element_bytes, how, group.size());
    request.rows = rows.bytes() / row_bytes;
  });
  RowPlan plan(group, request, labelled, checks, terms);
  Buffer whole;
  allocate_together(
      group, plan.total() * row_bytes, [&] { whole = room(plan.count() * row_bytes); }, labelled);
  plan.gather(rows, whole, width);
}

template <Score T>
std::vector<Scored<T>> top_k(Group& group, std::span<const T> scores,
                             std::span<const std::int64_t> ids, std::size_t k,
                             const CallOptions& options) {
  const CallOptions labelled = named(options, "top_k");
  const std::string terms = std::string(name_of(dtype_of<T>())) + ", k=" + std::to_string(k);
  std::vector<Scored<T>> best;
  const Outcome selected = attempt([&] { best = select_best(scores, ids, k); });
  RowPlan plan(group, {best.size(), std::nullopt, std::nullopt, std::nullopt}, labelled, selected,
               terms);
  const std::size_t bytes = plan.total() * sizeof(Scored<T>);
  std::vector<Scored<T>> all;
  allocate_together(group, bytes, [&] { all.resize(plan.total()); }, labelled);
  plan.gather(std::span(best), std::span(all), sizeof(Scored<T>));
  const auto merge = [&] {
    std::vector<T> all_scores(all.size());
    std::vector<std::int64_t> all_ids(all.size());
    std::ranges::transform(all, all_scores.begin(), &Scored<T>::score);
    std::ranges::transform(all, all_ids.begin(), &Scored<T>::id);
    best = select_best<T>(all_scores, all_ids, k);
  };
  allocate_together(group, bytes, merge, labelled);
  return best;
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
