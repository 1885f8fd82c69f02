#include "federated/global_model.hpp"

#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>

#include "federated/flat.hpp"

namespace instep::detail {
namespace {

/// Once a sum is this much smaller than its peak, what is left of the peak's rounding could show.
constexpr double most_shrinkage = 0x1p30;

/// A model's weighted numbers, and then its weight.
struct Terms {
  explicit Terms(const LatestMean::Weighted& entry) : weight(entry.weight) {
    if (entry.values) values = *entry.values;
  }

  double operator[](std::size_t index) const {
    return index < values.size() ? weight * values[index] : weight;
  }

  std::span<const double> values;
  double weight;
};

/// The rounded sum and its error (Knuth's TwoSum).
std::pair<double, double> two_sum(double one, double other) {
  const double sum = one + other;
  const double part = sum - one;
  return {sum, (one - (sum - part)) + (other - part)};
}

}  // namespace

inline void LatestMean::Sum::add(double term) {
  const auto [sum, error] = two_sum(high, term);
  std::tie(high, low) = std::isfinite(sum) ? two_sum(sum, low + error) : std::pair(sum, 0.0);
}

LatestMean::Sum LatestMean::sum_anew(std::size_t index) const {
  Sum sum;
  for (const auto& [client, entry] : models_) sum.add(Terms(entry)[index]);
  return sum;
}

void LatestMean::replace(std::int64_t client, const Weighted& entry) {
  const Weighted old = std::exchange(models_[client], entry);
  if (entry.values) {
    sums_->resize(entry.values->size() + 1);
  } else {
    models_.erase(client);
  }
  const std::span sums(*sums_);
  const Terms old_terms(old);
  const Terms new_terms(entry);
  for (std::size_t index = 0; index < sums.size(); ++index) {
    Sum sum = sums[index];
    const double gone = old_terms[index];
    const double come = new_terms[index];
    if (gone == come || (std::isinf(come) && come == sum.high)) continue;  // As in a mask.
    sum.add(come);
    sum.add(-gone);
    sum.peak = std::max({sum.peak, std::abs(gone), std::abs(come)});
    sums[index] = sum.peak <= most_shrinkage * std::abs(sum.high) ? sum : sum_anew(index);
  }
}

std::vector<double> LatestMean::mean() const {
  std::vector<double> values(sums_->size() - 1);
  const double total = sums_->back().high;
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = (*sums_)[i].high / total;
  return values;
}

GlobalModel::GlobalModel(std::span<const double> start, UpdateRule rule)
    : rule_(rule), values_(std::make_shared<std::vector<double>>(start.begin(), start.end())) {}

void GlobalModel::add(std::int64_t client, std::span<const double> update, double weight,
                      std::int64_t staleness) {
  if (update.size() != values_->size()) throw std::invalid_argument("an update has another length");
  if (rule_.kind == UpdateRule::Kind::latest) {
    set_latest(client, update, weight);
    publish(latest_.mean());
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
  latest_.replace(client,
                  {std::make_shared<std::vector<double>>(model.begin(), model.end()), weight});
}

void GlobalModel::drop(std::int64_t client) {
  if (!latest().contains(client)) return;
  latest_.replace(client, {});
  if (!latest().empty()) publish(latest_.mean());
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

void copy_model(const Snapshot& snapshot, std::span<double> model) {
  if (model.size() != snapshot->size()) throw std::invalid_argument("a model has another length");
  std::ranges::copy(*snapshot, model.begin());
}

}  // namespace instep::detail
