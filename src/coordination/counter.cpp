#include "coordination/counter.hpp"

#include "group/core.hpp"

namespace instep::detail {

Counter::Counter(Group group, int owner, CallOptions options)
    : group_(std::move(group)),
      options_(std::move(options)),
      owner_(owner),
      index_(static_cast<int>(Access::core(group_).draw_serial() % counters_per_rank)) {
  // A slot is never reset, so its owner says where this counter's zero lies.
  const std::int64_t own = Access::core(group_).add(group_.rank(), index_, 0, options_);
  std::vector<std::int64_t> zeros(static_cast<std::size_t>(group_.size()));
  group_.all_gather(std::span(&own, 1), std::span(zeros), options_);
  zero_ = zeros.at(static_cast<std::size_t>(owner));
}

std::int64_t Counter::add(std::int64_t amount) {
  return Access::core(group_).add(owner_, index_, amount, options_) - zero_;
}

}  // namespace instep::detail
