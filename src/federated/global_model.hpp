// The global model of asynchronous federated learning, and how updates change it.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

namespace instep::detail {

struct UpdateRule {
  /// FedBuff applies the mean of this many updates, whose parameters are changes. 0 is FedAsync,
  /// which mixes in each update, a whole model, as it comes.
  std::int64_t buffer = 0;
  double rate = 1;
  double staleness_exponent = 0;
  /// The vector's remainder is buffers, which are values under either rule.
  std::size_t parameter_length = 0;
};

class GlobalModel {
 public:
  using Snapshot = std::shared_ptr<const std::vector<double>>;

  GlobalModel(std::span<const double> start, UpdateRule rule);

  /// `staleness` counts the versions since the one that the client started from.
  void add(std::span<const double> update, double weight, std::int64_t staleness);
  /// Applies what is buffered.
  void flush();

  /// It never changes, so it can be sent while updates go on.
  [[nodiscard]] Snapshot snapshot() const { return values_; }
  [[nodiscard]] std::int64_t version() const { return version_; }

 private:
  void publish(std::vector<double> values);

  UpdateRule rule_;
  Snapshot values_;
  std::int64_t version_ = 0;
  std::vector<double> sum_;
  double total_ = 0;
  std::int64_t buffered_ = 0;
};

}  // namespace instep::detail
