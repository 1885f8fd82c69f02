#include "federated/global_model.hpp"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>

#include "federated/flat.hpp"

namespace instep::detail {
namespace {

/// An update averages its cohort anew, and then the cohorts. Subtracting the old model from one
/// running sum would be quicker, but a huge value would leave its rounding error there for good.
constexpr std::int64_t clients_per_cohort = 32;

GlobalModel::Weighted mean_of(const auto& entries, std::size_t length) {
  double total = 0;
  for (const auto& [key, entry] : entries) total += entry.weight;
  std::vector<double> mean(length);
  for (const auto& [key, entry] : entries) {
    for (std::size_t i = 0; i < length; ++i) mean[i] += entry.weight * (*entry.values)[i];
  }
  for (double& value : mean) value /= total;
  return {std::make_shared<std::vector<double>>(std::move(mean)), total};
}

}  // namespace

GlobalModel::GlobalModel(std::span<const double> start, UpdateRule rule)
    : rule_(rule), values_(std::make_shared<std::vector<double>>(start.begin(), start.end())) {}

void GlobalModel::add(std::int64_t client, std::span<const double> update, double weight,
                      std::int64_t staleness) {
  if (update.size() != values_->size()) throw std::invalid_argument("an update has another length");
  if (rule_.kind == UpdateRule::Kind::latest) {
    set_latest(client, update, weight);
    values_ = mean_of(cohort_means_, update.size()).values;
    ++version_;
    return;
  }
  const double freshness = std::pow(1 + static_cast<double>(staleness), -rule_.staleness_exponent);
  if (rule_.kind == UpdateRule::Kind::mix) {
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

void GlobalModel::set_latest(std::int64_t client, std::span<const double> model, double weight) {
  if (model.size() != values_->size()) throw std::invalid_argument("a model has another length");
  latest_[client] = {std::make_shared<std::vector<double>>(model.begin(), model.end()), weight};
  const std::int64_t first = client - (client % clients_per_cohort);
  const std::ranges::subrange cohort(latest_.lower_bound(first),
                                     latest_.lower_bound(first + clients_per_cohort));
  cohort_means_[first] = mean_of(cohort, model.size());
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

void copy_model(const GlobalModel::Snapshot& snapshot, std::span<double> model) {
  if (model.size() != snapshot->size()) throw std::invalid_argument("a model has another length");
  std::ranges::copy(*snapshot, model.begin());
}

}  // namespace instep::detail
