// What a label of one sample would be worth. Local: a score depends on nothing but that sample, so
// it has the same bits on whichever rank and in whichever batch it is computed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

namespace instep::detail {

/// Random numbers that depend only on seed, round, step and id.
class Draws {
 public:
  Draws(std::uint64_t seed, std::uint64_t round) : stream_(mixed(mixed(0, seed), round)) {}

  [[nodiscard]] Draws at_step(std::uint64_t step) const { return {stream_, step}; }

  /// Between 0 and 1, and neither.
  [[nodiscard]] double uniform(std::int64_t id) const {
    const auto bits = mixed(stream_, static_cast<std::uint64_t>(id)) >> 12U;
    return (static_cast<double>(static_cast<std::int64_t>(bits)) + 0.5) * 0x1p-52;
  }

 private:
  /// Output number `index` of the SplitMix64 generator that starts at `state`.
  static std::uint64_t mixed(std::uint64_t state, std::uint64_t index) {
    std::uint64_t bits = state + ((index + 1) * 0x9E3779B97F4A7C15U);
    bits = (bits ^ (bits >> 30U)) * 0xBF58476D1CE4E5B9U;
    bits = (bits ^ (bits >> 27U)) * 0x94D049BB133111EBU;
    return bits ^ (bits >> 31U);
  }

  std::uint64_t stream_;
};

// These take one sample's logits, of two classes or more. A logit of -inf rules its class out. NaN,
// +inf, or no class left gives NaN. Higher scores are asked first.

/// 1 - the highest probability.
double least_confidence(std::span<const double> logits);
/// 1 - the gap between the two highest probabilities.
double margin(std::span<const double> logits);
double entropy(std::span<const double> logits);
/// The mutual information between label and pass. `logits` holds the passes one after another.
double bald(std::span<const double> logits, std::size_t classes);

/// Of one output's values in several passes, about their mean. NaN unless all are finite.
double variance(std::span<const double> passes);

/// The cross-entropy's gradient by the logits, were the likeliest class the label.
void logit_gradient(std::span<const double> logits, std::span<float> gradient);

// These take a batch, with a row of logits for each sample.

/// `measure` is the name of one of the scores above. A row has `passes` times `classes` values for
/// each of its positions, such as pixels, and its score is the mean of theirs.
void score_uncertainty(const std::string& measure, std::span<const double> logits,
                       std::size_t passes, std::size_t classes, std::span<double> scores);
void logit_gradients(std::span<const double> logits, std::size_t classes,
                     std::span<float> gradients);

void score_randomly(const Draws& draws, std::span<const std::int64_t> ids,
                    std::span<double> scores);

}  // namespace instep::detail
