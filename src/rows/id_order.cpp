#include "rows/id_order.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <deque>
#include <numeric>
#include <utility>
#include <vector>

#include "diagnosis/words.hpp"
#include "os/huge_pages.hpp"

namespace instep::detail {
namespace {

using Ids = std::span<const std::int64_t>;
using Places = std::span<std::int64_t>;

constexpr std::size_t few_ids = 12;
/// More buckets than this would not all keep their cache line while they are filled.
constexpr int most_bucket_bits = 11;
/// Up to this many bits for each id, a bitmap is smaller than the ids, and beats splitting them.
constexpr std::uint64_t most_bits_per_id = 16;
/// A larger bitmap would not stay in the cache.
constexpr std::uint64_t most_bits = std::uint64_t{1} << 24U;
constexpr std::size_t word_bits = 64;

/// Offsets are unsigned, so that they span the whole of int64.
struct Range {
  std::int64_t low;
  std::int64_t high;

  explicit Range(Ids ids) : low(ids.front()), high(low) {
    for (const std::int64_t id : ids) {
      low = std::min(low, id);
      high = std::max(high, id);
    }
  }

  [[nodiscard]] std::uint64_t offset(std::int64_t id) const {
    return static_cast<std::uint64_t>(id) - static_cast<std::uint64_t>(low);
  }
};

/// A radix sort that moves no indices: ids are split by their top bits, each bucket is replaced by
/// its places, and repeating the split reads those back. So every sweep streams or stays in cache.
class Placer {
 public:
  std::int64_t next_place = 0;

  // NOLINTNEXTLINE(misc-no-recursion): each level takes at least three of an id's 64 bits.
  void place(Ids ids, Places places, std::size_t depth) {
    if (ids.size() <= few_ids) return compare(ids, places);
    const Range range(ids);
    const std::uint64_t width = range.offset(range.high);
    if (width < std::min(most_bits, most_bits_per_id * ids.size())) return mark(ids, range, places);

    const int bits = std::min(most_bucket_bits, static_cast<int>(std::bit_width(ids.size())));
    const int shift = static_cast<int>(std::bit_width(width)) - bits;
    const auto bucket = [range, shift](std::int64_t id) { return range.offset(id) >> shift; };
    Level& level = level_at(depth, ids.size());
    const Places split = level.split.span();
    auto& cursors = level.cursors;

    cursors.assign(bucket(range.high) + 1, 0);
    for (const std::int64_t id : ids) ++cursors[bucket(id)];
    std::exclusive_scan(cursors.begin(), cursors.end(), cursors.begin(), std::size_t{0});
    for (const std::int64_t id : ids) split[cursors[bucket(id)]++] = id;
    for (std::size_t first = 0; std::size_t& cursor : cursors) {
      const Places part = split.subspan(first, cursor - first);
      place(part, part, depth + 1);
      std::swap(first, cursor);
    }
    for (std::size_t i = 0; i < ids.size(); ++i) places[i] = split[cursors[bucket(ids[i])]++];
  }

 private:
  struct Level {
    os::Scratch<std::int64_t> split;
    std::vector<std::size_t> cursors;
  };

  Level& level_at(std::size_t depth, std::size_t count) {
    if (depth == levels_.size()) levels_.emplace_back();
    Level& level = levels_[depth];
    if (level.split.span().size() < count) level.split = os::Scratch<std::int64_t>(count);
    return level;
  }

  void compare(Ids ids, Places places) {
    std::array<std::int64_t, few_ids> seen;
    std::array<std::size_t, few_ids> origins;
    std::size_t distinct = 0;
    for (std::size_t i = 0; i < ids.size(); ++i) {
      seen[distinct] = ids[i];
      origins[distinct] = i;
      bool repeated = false;
      for (std::size_t j = 0; j < distinct; ++j) repeated |= seen[j] == ids[i];
      distinct += repeated ? 0 : 1;
      places[i] = dropped;
    }
    for (std::size_t i = 0; i < distinct; ++i) {
      std::int64_t lower = 0;
      for (std::size_t j = 0; j < distinct; ++j) lower += seen[j] < seen[i] ? 1 : 0;
      places[origins[i]] = next_place + lower;
    }
    next_place += static_cast<std::int64_t>(distinct);
  }

  /// Sets a bit for each id. Its place is then the number of bits below its own.
  void mark(Ids ids, const Range range, Places places) {
    const std::uint64_t last = range.offset(range.high);
    std::vector<std::uint64_t> words((last / word_bits) + 1);
    std::uint64_t distinct = 0;
    for (std::size_t i = 0; i < ids.size(); ++i) {
      const std::uint64_t offset = range.offset(ids[i]);
      const std::uint64_t bit = std::uint64_t{1} << (offset % word_bits);
      std::uint64_t& word = words[offset / word_bits];
      const bool repeated = (std::exchange(word, word | bit) & bit) != 0;
      places[i] = repeated ? dropped : static_cast<std::int64_t>(offset);
      distinct += repeated ? 0 : 1;
    }
    const std::int64_t first = next_place;
    next_place += static_cast<std::int64_t>(distinct);
    if (first == 0 && distinct == last + 1) return;  // Without gaps, the offsets are the places.

    std::vector<std::int64_t> below(words.size());
    std::transform_exclusive_scan(words.begin(), words.end(), below.begin(), first, std::plus(),
                                  [](std::uint64_t word) { return std::popcount(word); });
    for (std::int64_t& place : places) {
      if (place == dropped) continue;
      const auto offset = static_cast<std::uint64_t>(place);
      const std::uint64_t lower_bits = (std::uint64_t{1} << (offset % word_bits)) - 1;
      place = below[offset / word_bits] + std::popcount(words[offset / word_bits] & lower_bits);
    }
  }

  std::deque<Level> levels_;  // A deque, so that a deeper level moves none above it.
};

/// Ids for a message, added in rising order.
class Listing {
 public:
  void add(std::int64_t first, std::int64_t last) {
    count_ += static_cast<std::size_t>(last - first) + 1;
    if (!runs_.empty() && runs_.back().second + 1 == first) {
      runs_.back().second = last;
    } else if (runs_.size() <= most_runs) {
      runs_.emplace_back(first, last);
    }
  }

  /// Such as "5 are missing (3, 7 to 10)".
  [[nodiscard]] std::string text(const std::string& state) const {
    if (count_ == 0) return "";
    std::vector<std::string> names;
    names.reserve(runs_.size());
    for (const auto& [first, last] : runs_) {
      const std::string between = first + (first < last ? 1 : 0) == last ? ", " : " to ";
      names.push_back(std::to_string(first) + (first < last ? between + std::to_string(last) : ""));
    }
    if (names.size() > most_runs) names.back() = "...";
    return std::to_string(count_) + (count_ == 1 ? " is " : " are ") + state + " (" +
           list_of(names) + ")";
  }

 private:
  static constexpr std::size_t most_runs = 7;

  std::size_t count_ = 0;
  std::vector<std::pair<std::int64_t, std::int64_t>> runs_;
};

}  // namespace

std::size_t place_ids(Ids ids, Places places) {
  Placer placer;
  placer.place(ids, places, 0);
  return static_cast<std::size_t>(placer.next_place);
}

std::string unexpected_ids(Ids ids, std::size_t distinct, std::size_t expected) {
  const auto is_stray = [&](std::int64_t id) {
    return id < 0 || std::cmp_greater_equal(id, expected);
  };
  if (distinct == expected && std::ranges::none_of(ids, is_stray)) return "";

  std::vector<std::int64_t> sorted(ids.begin(), ids.end());
  std::ranges::sort(sorted);
  sorted.erase(std::ranges::unique(sorted).begin(), sorted.end());
  const auto end = static_cast<std::int64_t>(expected);
  Listing missing;
  Listing stray;
  std::int64_t next = 0;
  for (const std::int64_t id : sorted) {
    if (is_stray(id)) {
      stray.add(id, id);
      continue;
    }
    if (id > next) missing.add(next, id - 1);
    next = id + 1;
  }
  if (next < end) missing.add(next, end - 1);
  const std::string gaps = missing.text("missing");
  const std::string extras = stray.text("out of range");
  return (expected == 0 ? "expected no ids" : "expected ids 0 to " + std::to_string(end - 1)) +
         ", but " + gaps + (gaps.empty() || extras.empty() ? "" : " and ") + extras;
}

}  // namespace instep::detail
