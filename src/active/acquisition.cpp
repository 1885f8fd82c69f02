#include "active/acquisition.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <map>
#include <stdexcept>
#include <vector>

namespace instep::detail {
namespace {

/// Softmax as odds against the likeliest class. Summing the others' odds apart from its 1 keeps
/// confident samples distinct, long after their highest probability has rounded to 1.
struct Softmax {
  explicit Softmax(std::span<const double> logits)
      : likeliest(static_cast<std::size_t>(std::ranges::max_element(logits) - logits.begin())),
        highest(logits[likeliest]) {
    if (!std::isfinite(highest)) others = std::numeric_limits<double>::quiet_NaN();
    for (std::size_t i = 0; i < logits.size(); ++i) {
      if (i == likeliest) continue;
      const double gap = highest - logits[i];
      const double odds = std::exp(-gap);
      others += odds;
      runner_up = std::max(runner_up, odds);
      if (odds > 0) weighted_gaps += odds * gap;
    }
  }

  [[nodiscard]] double total() const { return 1 + others; }
  [[nodiscard]] double probability(double logit) const {
    return std::exp(logit - highest) / total();
  }
  [[nodiscard]] double entropy() const { return std::log1p(others) + (weighted_gaps / total()); }

  std::size_t likeliest;
  double highest;
  double others = 0;
  double runner_up = 0;
  double weighted_gaps = 0;
};

/// Rounds to 40 bits, so that samples that differ only in the order of their classes tie.
double without_noise(double score) {
  constexpr std::uint64_t last_kept = 1U << 12U;
  if (std::isnan(score)) return score;
  return std::bit_cast<double>((std::bit_cast<std::uint64_t>(score) + (last_kept / 2)) &
                               ~(last_kept - 1));
}

}  // namespace

double least_confidence(std::span<const double> logits) {
  const Softmax softmax(logits);
  return without_noise(softmax.others / softmax.total());
}

double margin(std::span<const double> logits) {
  const Softmax softmax(logits);
  return without_noise((softmax.others + softmax.runner_up) / softmax.total());
}

double entropy(std::span<const double> logits) { return without_noise(Softmax(logits).entropy()); }

double bald(std::span<const double> logits, std::size_t classes) {
  const double share = static_cast<double>(classes) / static_cast<double>(logits.size());
  std::vector<double> mean(classes);
  double mean_entropy = 0;
  for (std::size_t first = 0; first < logits.size(); first += classes) {
    const auto pass = logits.subspan(first, classes);
    const Softmax softmax(pass);
    mean_entropy += share * softmax.entropy();
    for (std::size_t i = 0; i < classes; ++i) mean[i] += share * softmax.probability(pass[i]);
  }
  for (double& probability : mean) probability = std::log(probability);
  const double information = Softmax(mean).entropy() - mean_entropy;
  // Passes that agree leave only the rounding error of that difference.
  return information < mean_entropy * 1e-12 ? 0 : without_noise(information);
}

double variance(std::span<const double> passes) {
  const auto count = static_cast<double>(passes.size());
  // About the first pass, so that passes that agree give exactly 0.
  double mean = 0;
  for (const double value : passes) mean += (value - passes[0]) / count;
  double squares = 0;
  for (const double value : passes) {
    const double deviation = value - passes[0] - mean;
    squares += deviation * deviation;
  }
  return without_noise(squares / count);
}

void logit_gradient(std::span<const double> logits, std::span<float> gradient) {
  const Softmax softmax(logits);
  for (std::size_t i = 0; i < logits.size(); ++i) {
    gradient[i] = static_cast<float>(softmax.probability(logits[i]));
  }
  gradient[softmax.likeliest] = static_cast<float>(-softmax.others / softmax.total());
}

void score_uncertainty(const std::string& measure, std::span<const double> logits,
                       std::size_t passes, std::size_t classes, std::span<double> scores) {
  if (scores.empty()) return;
  const std::size_t width = passes * classes;
  if (logits.empty() || width == 0 || logits.size() % (scores.size() * width) != 0) {
    throw std::invalid_argument("there must be one row of logits for each sample");
  }
  const std::map<std::string, double (*)(std::span<const double>)> by_name{
      {"least_confidence", least_confidence},
      {"margin", margin},
      {"entropy", entropy},
      {"variance", variance}};
  const auto score = measure == "bald" ? nullptr : by_name.at(measure);
  const std::size_t positions = logits.size() / (scores.size() * width);
  for (std::size_t i = 0; i < scores.size(); ++i) {
    double sum = 0;
    for (std::size_t at = i * positions; at < (i + 1) * positions; ++at) {
      const auto values = logits.subspan(at * width, width);
      sum += score != nullptr ? score(values) : bald(values, classes);
    }
    scores[i] = without_noise(sum / static_cast<double>(positions));
  }
}

void logit_gradients(std::span<const double> logits, std::size_t classes,
                     std::span<float> gradients) {
  if (classes == 0 || logits.size() % classes != 0 || gradients.size() != logits.size()) {
    throw std::invalid_argument("logits and gradients must be rows of the same shape");
  }
  for (std::size_t first = 0; first < logits.size(); first += classes) {
    logit_gradient(logits.subspan(first, classes), gradients.subspan(first, classes));
  }
}

void score_randomly(const Draws& draws, std::span<const std::int64_t> ids,
                    std::span<double> scores) {
  if (ids.size() != scores.size()) throw std::invalid_argument("each id needs one score");
  std::ranges::transform(ids, scores.begin(), [&](std::int64_t id) { return draws.uniform(id); });
}

}  // namespace instep::detail
