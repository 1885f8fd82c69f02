#include "rows/selection.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <stdexcept>
#include <string>

namespace instep::detail {
namespace {

constexpr std::size_t least_room = 1024;

constexpr auto is_better = [](const auto& a, const auto& b) {
  return a.score > b.score || (a.score == b.score && a.id < b.id);
};

/// Spreads ids that differ only in a few bits, high or low, over the top bits.
std::uint64_t scrambled(std::int64_t id) {
  constexpr std::uint64_t golden_ratio = 0x9E37'79B9'7F4A'7C15;
  const std::uint64_t once = static_cast<std::uint64_t>(id) * golden_ratio;
  return (once ^ (once >> 32U)) * golden_ratio;
}

/// Leaves one entry for each id, with its highest score.
template <class T>
void merge_repeats(std::vector<Scored<T>>& entries) {
  constexpr std::size_t vacant = std::numeric_limits<std::size_t>::max();
  const auto bits = static_cast<unsigned>(std::bit_width(entries.size())) + 1;
  std::vector<std::size_t> slots(std::size_t{1} << bits, vacant);
  std::size_t kept = 0;
  for (const Scored<T> entry : entries) {
    std::size_t slot = scrambled(entry.id) >> (64 - bits);
    while (slots[slot] != vacant && entries[slots[slot]].id != entry.id) {
      slot = (slot + 1) & (slots.size() - 1);
    }
    if (slots[slot] == vacant) {
      slots[slot] = kept;
      entries[kept++] = entry;
    } else if (T& highest = entries[slots[slot]].score; entry.score > highest) {
      highest = entry.score;
    }
  }
  entries.resize(kept);
}

/// Keeps the `k` best ids. If there are that many, returns true and puts the worst of them last.
template <class T>
bool cut(std::vector<Scored<T>>& entries, std::size_t k) {
  merge_repeats(entries);
  if (entries.size() < k) return false;
  if (k > 0) {
    const auto last = entries.begin() + static_cast<std::ptrdiff_t>(k - 1);
    std::ranges::nth_element(entries, last, is_better);
  }
  entries.resize(k);
  return k > 0;
}

}  // namespace

template <Score T>
std::vector<Scored<T>> select_best(std::span<const T> scores, std::span<const std::int64_t> ids,
                                   std::size_t k) {
  if (scores.size() != ids.size()) {
    throw std::invalid_argument("there are " + std::to_string(scores.size()) + " scores, but " +
                                std::to_string(ids.size()) + " ids");
  }
  k = std::min(k, scores.size());
  const std::size_t room = std::max(2 * k, least_room);
  std::vector<Scored<T>> best;
  best.reserve(std::min(room, scores.size()));
  // Repeats are merged before the bar is raised, so they cannot crowd out other ids.
  using Limits = std::numeric_limits<T>;
  Scored<T> bar{Limits::has_infinity ? -Limits::infinity() : Limits::lowest(),
                std::numeric_limits<std::int64_t>::max()};
  for (std::size_t i = 0; i < scores.size(); ++i) {
    if (scores[i] < bar.score) [[likely]]
      continue;
    if (std::isnan(scores[i])) {
      throw std::invalid_argument("the score of id " + std::to_string(ids[i]) + " is NaN");
    }
    if (scores[i] == bar.score && ids[i] > bar.id) continue;
    best.push_back({scores[i], ids[i]});
    if (best.size() == room && cut(best, k)) bar = best.back();
  }
  cut(best, k);
  std::ranges::sort(best, is_better);
  return best;
}

template std::vector<Scored<float>> select_best(std::span<const float>,
                                                std::span<const std::int64_t>, std::size_t);
template std::vector<Scored<double>> select_best(std::span<const double>,
                                                 std::span<const std::int64_t>, std::size_t);
template std::vector<Scored<std::int64_t>> select_best(std::span<const std::int64_t>,
                                                       std::span<const std::int64_t>, std::size_t);

}  // namespace instep::detail
