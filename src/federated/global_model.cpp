#include "federated/global_model.hpp"

#include <cmath>
#include <utility>

#include "federated/flat.hpp"

namespace instep::detail {

GlobalModel::GlobalModel(std::span<const double> start, UpdateRule rule)
    : rule_(rule), values_(std::make_shared<std::vector<double>>(start.begin(), start.end())) {}

void GlobalModel::add(std::span<const double> update, double weight, std::int64_t staleness) {
  if (update.size() != values_->size()) throw std::invalid_argument("an update has another length");
  const double freshness = std::pow(1 + static_cast<double>(staleness), -rule_.staleness_exponent);
  if (rule_.buffer == 0) {
    std::vector<double> mixed = *values_;
    flat::blend(mixed, update, rule_.rate * freshness);
    publish(std::move(mixed));
    return;
  }
  const double share = weight * freshness;
  sum_.resize(update.size());
  for (std::size_t i = 0; i < update.size(); ++i) sum_[i] += share * update[i];
  total_ += share;
  if (++buffered_ == rule_.buffer) flush();
}

void GlobalModel::flush() {
  std::vector<double> next = std::exchange(sum_, {});
  const double total = std::exchange(total_, 0);
  buffered_ = 0;
  if (total == 0) return;
  for (double& value : next) value /= total;
  for (std::size_t i = 0; i < rule_.parameter_length; ++i) {
    next[i] = (*values_)[i] + (rule_.rate * next[i]);
  }
  publish(std::move(next));
}

void GlobalModel::publish(std::vector<double> values) {
  values_ = std::make_shared<std::vector<double>>(std::move(values));
  ++version_;
}

}  // namespace instep::detail
