#include "data/assembly.hpp"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

namespace instep::detail {

Assembly::Assembly(std::size_t ranks) : ranks_(ranks) {}

std::size_t Assembly::add_volume(std::optional<std::int64_t> size) {
  volumes_.push_back({.size = size, .whole = size == 0});
  return volumes_.size() - 1;
}

Assembly::Verdict Assembly::offer(std::size_t rank, std::size_t volume, std::int64_t index) {
  Volume& into = volumes_.at(volume);
  Rank& from = ranks_.at(rank);
  if (index < 0 || (into.size && index >= *into.size)) {
    throw std::out_of_range("a volume has no index " + std::to_string(index));
  }
  const bool opens = !into.whole && into.arrivals.empty();
  if (opens && into.size > 1 && !may_open(from, volume)) return Verdict::held;
  from.held_at.reset();
  from.delivered_then.clear();
  if (into.whole || !into.arrivals.try_emplace(index, std::ssize(into.arrivals)).second) {
    return Verdict::repeated;
  }
  ++from.delivered;
  if (!into.size) return Verdict::taken;

  if (opens) {  // Those who were held at this volume's door may follow.
    for (Rank& each : ranks_) {
      if (each.held_at == volume) each.held_at.reset();
    }
  }
  if (std::ranges::count(into.contributors, rank) == 0) {
    into.contributors.push_back(rank);
    ++from.open;
  }
  for (const std::size_t each : into.contributors) ranks_[each].delivered_then.clear();
  if (std::ssize(into.arrivals) < into.size) return Verdict::taken;
  for (const std::size_t each : into.contributors) --ranks_[each].open;
  into = {.size = into.size, .whole = true};
  return Verdict::completes;
}

void Assembly::finish(std::size_t rank) { ranks_.at(rank).finished = true; }

bool Assembly::may_open(Rank& rank, std::size_t volume) {
  if (rank.open < rank.allowance) return true;
  rank.held_at = volume;
  if (rank.delivered_then.empty()) {
    for (const Rank& each : ranks_) rank.delivered_then.push_back(each.delivered);
  }
  if (!waits_in_vain(rank, volumes_[volume].size.value_or(0))) return false;
  rank.allowance = rank.open + 1;
  return true;
}

/// Whether each other rank is finished, or held too, or has delivered a volume's worth of pieces
/// that were of no use to this one.
bool Assembly::waits_in_vain(const Rank& rank, std::int64_t size) const {
  for (std::size_t at = 0; at < ranks_.size(); ++at) {
    const Rank& other = ranks_[at];
    const bool stands = other.finished || (other.held_at && other.open >= other.allowance);
    if (!stands && other.delivered - rank.delivered_then[at] < size) return false;
  }
  return true;
}

std::vector<std::int64_t> Assembly::indices_of(const Volume& volume) {
  std::vector<std::int64_t> indices;
  indices.reserve(volume.arrivals.size());
  for (const auto& [index, arrival] : volume.arrivals) indices.push_back(index);
  std::ranges::sort(indices);
  return indices;
}

std::vector<std::int64_t> Assembly::order(std::size_t volume) const {
  const Volume& of = volumes_.at(volume);
  std::vector<std::int64_t> order = indices_of(of);
  for (std::int64_t& index : order) index = of.arrivals.at(index);
  return order;
}

std::vector<Assembly::Gap> Assembly::gaps() const {
  std::vector<Gap> gaps;
  for (std::size_t number = 0; number < volumes_.size(); ++number) {
    const Volume& volume = volumes_[number];
    if (volume.whole) continue;
    const std::vector<std::int64_t> indices = indices_of(volume);
    const std::int64_t highest = indices.empty() ? -1 : indices.back();
    const std::int64_t last = volume.size ? *volume.size - 1 : highest;
    std::size_t first = 0;
    while (first < indices.size() && std::cmp_equal(indices[first], first)) ++first;
    if (const std::int64_t count = last - std::ssize(indices) + 1; count > 0) {
      gaps.push_back({number, static_cast<std::int64_t>(first), count});
    }
  }
  return gaps;
}

}  // namespace instep::detail
