#include "active/diverse.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <stdexcept>

#include "coordination/agree.hpp"

namespace instep::detail {
namespace {

using Row = std::span<const float>;

/// The order of the additions is fixed by the index alone, never by the address, so that a sample
/// gives the same bits wherever it lies. The columns let the compiler vectorise within that order.
template <class Term>
double sum_over(Row left, Row right, Term term) {
  constexpr std::size_t columns = 8;
  std::array<double, columns> sums{};
  std::size_t first = 0;
  for (; first + columns <= left.size(); first += columns) {
    for (std::size_t column = 0; column < columns; ++column) {
      sums[column] += term(left[first + column], right[first + column]);
    }
  }
  double total = 0;
  for (; first < left.size(); ++first) total += term(left[first], right[first]);
  for (const double sum : sums) total += sum;
  return total;
}

double dot(Row left, Row right) {
  return sum_over(left, right, [](double a, double b) { return a * b; });
}

double squared_distance(Row left, Row right) {
  return sum_over(left, right, [](double a, double b) { return (a - b) * (a - b); });
}

/// A sample's claim to be the next pick. The default loses to all.
struct Bid {
  double worth = -1;
  std::int64_t id = 0;

  [[nodiscard]] bool is_void() const { return worth < 0; }
  [[nodiscard]] bool beats(const Bid& other) const {
    return worth > other.worth || (worth == other.worth && id < other.id);
  }
};

Row row_of(Row rows, std::size_t width, std::size_t index) {
  return rows.subspan(index * width, width);
}

/// The centres so far, and each candidate's squared distance to the nearest one.
///
/// Distances are brought up to date lazily. A new centre can only shorten them, so a stale one is
/// an upper bound, and a candidate that loses even with it needs no arithmetic. A minimum does not
/// depend on when its terms are taken, so the picks are those of the eager algorithm.
class Picker {
 public:
  /// Collective. Takes all the memory for `count` picks, and starts from all ranks' `centres`.
  Picker(Group& group, const Candidates& candidates, Row centres, std::size_t count,
         const CallOptions& options)
      : group_(group), candidates_(candidates), options_(options) {
    const std::size_t width = candidates.width;
    const Outcome checks = attempt([&] {
      if (width == 0 || candidates.rows.size() != candidates.ids.size() * width) {
        throw std::invalid_argument("there must be one row, not empty, for each id");
      }
      if (centres.size() % width != 0) {
        throw std::invalid_argument("the centres must be as wide as the candidates");
      }
      nearest_.resize(candidates.ids.size());
    });
    std::vector<std::size_t> lengths;
    std::size_t length = 0;
    std::size_t available = 0;
    for (const auto [ids, numbers] :
         agree(group, checks, {}, {candidates.ids.size(), centres.size()}, options)) {
      available += ids;
      length += lengths.emplace_back(numbers);
    }
    const std::size_t picks = std::min(count, available);
    const auto allocate = [&] {
      picked_.reserve(picks);
      centres_.reserve(length + (picks * width));
      centres_.resize(length);
    };
    agree_on(group, allocate, options);
    group.all_gather(centres, Blocks(std::span(centres_), lengths), options);
  }

  [[nodiscard]] Row candidate(std::size_t index) const {
    return row_of(candidates_.rows, candidates_.width, index);
  }
  [[nodiscard]] Row centre(std::size_t index) const {
    return row_of(centres_, candidates_.width, index);
  }
  [[nodiscard]] const std::vector<std::int64_t>& picked() const { return picked_; }

  /// Makes the group's worthiest candidate a centre; false if none is left.
  ///
  /// `worth(candidate, squared distance, worth to beat)` must not fall as the distance grows, and
  /// may return anything negative for a loser. `distance(candidate, centre)` is squared.
  template <class Worth, class Distance>
  bool pick(Worth worth, Distance distance) {
    const std::size_t centres = centres_.size() / candidates_.width;
    Bid best;
    std::size_t best_index = 0;
    for (std::size_t index = 0; index < nearest_.size(); ++index) {
      auto& [bound, seen] = nearest_[index];
      if (bound == taken) continue;
      Bid bid{worth(index, bound, best.worth), candidates_.ids[index]};
      while (bid.beats(best) && seen < centres) {
        const double next = distance(index, seen++);
        if (next >= bound) continue;
        bound = next;
        bid.worth = worth(index, bound, best.worth);
      }
      if (bid.beats(best)) {
        best = bid;
        best_index = index;
      }
    }
    return award(best, best_index);
  }

 private:
  static constexpr double taken = -1;

  struct Nearest {
    double bound = std::numeric_limits<double>::infinity();
    std::size_t seen = 0;  ///< How many of the centres `bound` accounts for.
  };

  bool award(const Bid& mine, std::size_t index) {
    std::vector<Bid> bids(static_cast<std::size_t>(group_.size()));
    group_.all_gather(std::span(&mine, 1), std::span(bids), options_);
    const auto winner = std::ranges::min_element(bids, &Bid::beats);
    if (winner->is_void()) return false;
    const auto owner = static_cast<int>(winner - bids.begin());
    centres_.resize(centres_.size() + candidates_.width);
    const auto row = std::span(centres_).last(candidates_.width);
    if (owner == group_.rank()) {
      std::ranges::copy(candidate(index), row.begin());
      nearest_[index].bound = taken;
    }
    group_.broadcast(row, owner, options_);
    picked_.push_back(winner->id);
    return true;
  }

  Group& group_;
  const Candidates& candidates_;
  const CallOptions& options_;
  std::vector<Nearest> nearest_;
  std::vector<float> centres_;
  std::vector<std::int64_t> picked_;
};

}  // namespace

std::vector<std::int64_t> pick_coreset(Group& group, const Candidates& candidates,
                                       std::span<const float> centres, std::size_t count,
                                       const CallOptions& options) {
  Picker picker(group, candidates, centres, count, options);
  const auto worth = [](std::size_t, double distance, double) { return distance; };
  const auto distance = [&](std::size_t index, std::size_t centre) {
    return squared_distance(picker.candidate(index), picker.centre(centre));
  };
  while (picker.picked().size() < count) {
    if (!picker.pick(worth, distance)) break;
  }
  return picker.picked();
}

std::vector<std::int64_t> pick_badge(Group& group, const Candidates& candidates,
                                     std::size_t classes, std::size_t count, const Draws& draws,
                                     const CallOptions& options) {
  Picker picker(group, candidates, {}, count, options);
  // The inner product of two outer products is the product of their factors' inner products.
  const auto inner = [&](Row left, Row right) {
    return dot(left.first(classes), right.first(classes)) *
           dot(left.subspan(classes), right.subspan(classes));
  };
  const auto squared_length = [&](Row row) { return inner(row, row); };
  std::vector<double> lengths;
  std::vector<double> centre_lengths;
  const auto allocate = [&] {
    if (classes >= candidates.width) throw std::invalid_argument("the rows hold no embedding");
    lengths.resize(candidates.ids.size());
    centre_lengths.reserve(picker.picked().capacity());
  };
  agree_on(group, allocate, options);
  for (std::size_t i = 0; i < lengths.size(); ++i) lengths[i] = squared_length(picker.candidate(i));
  const auto distance = [&](std::size_t index, std::size_t centre) {
    const double shared = inner(picker.candidate(index), picker.centre(centre));
    return std::max(0.0, lengths[index] + centre_lengths[centre] - (2 * shared));
  };

  for (std::size_t step = 0; step < count; ++step) {
    // The highest weight / (exponential draw) is a draw in proportion to the weights, and needs no
    // sum over the ranks, whose rounding would depend on their number.
    const Draws now = draws.at_step(step);
    const auto worth = [&](std::size_t index, double weight, double to_beat) {
      if (step == 0) return lengths[index];
      const double uniform = now.uniform(candidates.ids[index]);
      // The exponential draw exceeds `uniform`, so few need the logarithm. 2 is room for rounding.
      return 2 * weight < to_beat * uniform ? -1 : weight / -std::log1p(-uniform);
    };
    if (!picker.pick(worth, distance)) break;
    centre_lengths.push_back(squared_length(picker.centre(step)));
  }
  return picker.picked();
}

}  // namespace instep::detail
