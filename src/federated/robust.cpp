#include "federated/robust.hpp"

#include <algorithm>
#include <numeric>
#include <optional>

#include "federated/reproducible_sum.hpp"

namespace instep::detail {
namespace {

constexpr std::size_t values_per_block = 1U << 16U;  // It stays in the second-level cache.
constexpr std::size_t narrowest_block = 64;

/// Deals out the coordinates in blocks, one for each rank in a wave. A block has a row for each
/// model, and its width does not depend on the number of ranks.
class BlockDealer {
 public:
  BlockDealer(Group& group, const Cohort& cohort, const CallOptions& options)
      : group_(group),
        cohort_(cohort),
        options_(options),
        models_(std::reduce(cohort.counts.begin(), cohort.counts.end())),
        width_(std::max(narrowest_block, values_per_block / std::max<std::size_t>(models_, 1))),
        widths_(cohort.counts.size()),
        outgoing_(cohort.own.size() * width_ * widths_.size()),
        block_(models_ * width_) {}

  [[nodiscard]] std::size_t models() const { return models_; }
  [[nodiscard]] std::size_t full_width() const { return width_; }
  /// Of each rank's block in this wave.
  [[nodiscard]] std::span<const std::size_t> widths() const { return widths_; }
  [[nodiscard]] std::size_t own_width() const {
    return widths_[static_cast<std::size_t>(group_.rank())];
  }
  [[nodiscard]] std::span<const double> row(std::size_t model) const {
    return std::span(block_).subspan(model * own_width(), own_width());
  }

  /// Collective. False once all coordinates have been dealt.
  bool next_wave() {
    if (dealt_ == cohort_.length) return false;
    std::vector<ConstBuffer> outgoing;
    std::span room(outgoing_);
    for (std::size_t& width : widths_) {
      width = std::min(width_, cohort_.length - dealt_);
      outgoing.emplace_back(room.first(cohort_.own.size() * width));
      for (const flat::Tensors model : cohort_.own) {
        flat::read_part(model, dealt_, room.first(width));
        room = room.subspan(width);
      }
      dealt_ += width;
    }
    std::vector<std::size_t> incoming = cohort_.counts;
    for (std::size_t& count : incoming) count *= own_width();
    const std::span block = std::span(block_).first(models_ * own_width());
    group_.all_to_all(outgoing, Blocks(block, incoming), options_);
    return true;
  }

 private:
  Group& group_;
  const Cohort& cohort_;
  const CallOptions& options_;
  std::size_t models_;
  std::size_t width_;
  std::size_t dealt_ = 0;
  std::vector<std::size_t> widths_;
  std::vector<double> outgoing_;
  std::vector<double> block_;
};

/// Sorts `values` first, so that their order does not matter.
double sum_of_sorted(std::span<double> values, std::size_t skipped, std::size_t count) {
  std::ranges::sort(values);
  const std::span kept = values.subspan(skipped, count);
  return std::accumulate(kept.begin(), kept.end(), 0.0);
}

double squared_distance(std::span<const double> from, std::span<const double> to) {
  double squares = 0;
  for (std::size_t i = 0; i < from.size(); ++i) {
    const double change = flat::change(from[i], to[i]);
    squares += change * change;
  }
  return squares;
}

}  // namespace

void trimmed_mean(Group& group, const Cohort& cohort, std::size_t cut, std::span<double> result,
                  const CallOptions& options) {
  std::optional<BlockDealer> blocks;
  std::vector<double> column;
  std::vector<double> means;
  const auto prepare = [&] {
    column.resize(blocks.emplace(group, cohort, options).models());
    means.resize(blocks.value().full_width());
    if (2 * cut >= column.size()) throw std::invalid_argument("no value would be left");
    if (result.size() != cohort.length) throw std::invalid_argument("a mean has another length");
  };
  agree_on(group, prepare, options);
  const std::size_t kept = column.size() - (2 * cut);
  for (BlockDealer& dealer = blocks.value(); dealer.next_wave();) {
    const std::span own = std::span(means).first(dealer.own_width());
    for (std::size_t i = 0; i < own.size(); ++i) {
      for (std::size_t row = 0; row < column.size(); ++row) column[row] = dealer.row(row)[i];
      own[i] = sum_of_sorted(column, cut, kept) / static_cast<double>(kept);
    }
    const std::size_t wave = std::reduce(dealer.widths().begin(), dealer.widths().end());
    group.gather(own, Blocks(result.first(wave), dealer.widths()), 0, options);
    result = result.subspan(wave);
  }
}

std::vector<double> krum_scores(Group& group, const Cohort& cohort, std::size_t neighbours,
                                const CallOptions& options) {
  std::optional<BlockDealer> blocks;
  std::optional<ReproducibleSum> distances;
  std::vector<double> matrix;
  std::vector<double> scores;
  const auto prepare = [&] {
    scores.resize(blocks.emplace(group, cohort, options).models());
    matrix.resize(2 * scores.size() * scores.size());
    distances.emplace(matrix).reset((cohort.length / blocks.value().full_width()) + 1);
    if (neighbours >= scores.size()) throw std::invalid_argument("the models are too few");
  };
  agree_on(group, prepare, options);
  const std::size_t models = scores.size();
  for (BlockDealer& dealer = blocks.value(); dealer.next_wave();) {
    for (std::size_t one = 0; one < models; ++one) {
      for (std::size_t other = 0; other < one; ++other) {
        const double part = squared_distance(dealer.row(one), dealer.row(other));
        distances.value().add((one * models) + other, {&part, 1}, 1);
        distances.value().add((other * models) + one, {&part, 1}, 1);
      }
    }
  }
  distances.value().finish(group, options);
  for (std::size_t one = 0; group.rank() == 0 && one < models; ++one) {
    scores[one] = sum_of_sorted(std::span(matrix).subspan(one * models, models), 1, neighbours);
  }
  group.broadcast(std::span(scores), 0, options);
  return scores;
}

}  // namespace instep::detail
