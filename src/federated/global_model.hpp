// The global model of asynchronous federated learning, and how updates change it.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

namespace instep::detail {

struct UpdateRule {
  enum class Kind : std::uint8_t {
    mix,     ///< FedAsync mixes in each update, a whole model, as it comes.
    buffer,  ///< FedBuff applies the mean of `buffer` updates, whose parameters are changes.
    latest,  ///< The weighted mean of each client's newest model.
  };

  Kind kind = Kind::mix;
  std::int64_t buffer = 0;
  double rate = 1;
  double staleness_exponent = 0;
  /// The vector's remainder is buffers, which are values under every rule.
  std::size_t parameter_length = 0;
};

/// A copy shares the vectors that never change.
class GlobalModel {
 public:
  using Snapshot = std::shared_ptr<const std::vector<double>>;
  struct Weighted {
    Snapshot values;
    double weight = 0;
  };

  GlobalModel(std::span<const double> start, UpdateRule rule);

  /// `staleness` counts the versions since the one that the client started from.
  void add(std::int64_t client, std::span<const double> update, double weight,
           std::int64_t staleness);
  /// Replaces one of `latest()`. By itself it makes no new version, so a checkpoint can use it.
  void set_latest(std::int64_t client, std::span<const double> model, double weight);
  /// Applies what is buffered.
  void flush();

  /// It never changes, so it can be sent while updates go on.
  [[nodiscard]] Snapshot snapshot() const { return values_; }
  [[nodiscard]] std::int64_t version() const { return version_; }
  /// By client; empty under the other rules.
  [[nodiscard]] const std::map<std::int64_t, Weighted>& latest() const { return latest_; }

 private:
  void publish(std::vector<double> values);

  UpdateRule rule_;
  Snapshot values_;
  std::int64_t version_ = 0;
  std::vector<double> sum_;
  double total_ = 0;
  std::int64_t buffered_ = 0;
  std::map<std::int64_t, Weighted> latest_;
  std::map<std::int64_t, Weighted> cohort_means_;
};

void copy_model(const GlobalModel::Snapshot& snapshot, std::span<double> model);

}  // namespace instep::detail
