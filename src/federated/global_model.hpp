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

using Snapshot = std::shared_ptr<const std::vector<double>>;

/// The weighted mean of each client's newest model. Replacing one costs the same for any number.
class LatestMean {
 public:
  struct Weighted {
    Snapshot values;
    double weight = 0;
  };

  /// An entry without values removes the client.
  void replace(std::int64_t client, const Weighted& entry);
  /// There must be a model.
  [[nodiscard]] std::vector<double> mean() const;
  [[nodiscard]] const std::map<std::int64_t, Weighted>& models() const { return models_; }

 private:
  /// A running sum of twice float64's precision.
  struct Sum {
    double high = 0;
    double low = 0;
    double peak = 0;  ///< The largest term that has come or gone, which bounds the error.

    inline void add(double term);
  };

  [[nodiscard]] Sum sum_anew(std::size_t index) const;

  std::map<std::int64_t, Weighted> models_;
  /// The last is of the weights. Copies share them, so only one of those may go on.
  std::shared_ptr<std::vector<Sum>> sums_ = std::make_shared<std::vector<Sum>>();
};

/// A copy shares the vectors that never change.
class GlobalModel {
 public:
  GlobalModel(std::span<const double> start, UpdateRule rule);

  /// `staleness` counts the versions since the one that the client started from.
  void add(std::int64_t client, std::span<const double> update, double weight,
           std::int64_t staleness);
  /// Replaces one of `latest()`. By itself it makes no new version, so a checkpoint can use it.
  void set_latest(std::int64_t client, std::span<const double> model, double weight);
  /// The client's model counts no more, until it sends another.
  void drop(std::int64_t client);
  /// Applies what is buffered.
  void flush();

  /// It never changes, so it can be sent while updates go on.
  [[nodiscard]] Snapshot snapshot() const { return values_; }
  [[nodiscard]] std::int64_t version() const { return version_; }
  /// By client; empty under the other rules.
  [[nodiscard]] const auto& latest() const { return latest_.models(); }

 private:
  void publish(std::vector<double> values);

  UpdateRule rule_;
  Snapshot values_;
  std::int64_t version_ = 0;
  std::vector<double> sum_;
  double total_ = 0;
  std::int64_t buffered_ = 0;
  LatestMean latest_;
};

void copy_model(const Snapshot& snapshot, std::span<double> model);

}  // namespace instep::detail
