// Finds memory that one part of a call writes while another uses it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

namespace instep::detail {

/// The addresses that a block or a tensor covers.
struct Footprint {
  Footprint(const void* data, std::size_t bytes, bool written, std::size_t of_part = 0)
      : first(reinterpret_cast<std::uintptr_t>(data)),
        end(first + bytes),
        is_written(written),
        part(of_part) {}

  [[nodiscard]] bool overlaps(const Footprint& other) const {
    return std::max(first, other.first) < std::min(end, other.end);
  }

  std::uintptr_t first;
  std::uintptr_t end;
  bool is_written;
  std::size_t part;
};

/// Whether two of different parts overlap, of which one is written. Sorts them.
inline bool has_conflict(std::span<Footprint> all) {
  std::ranges::sort(all, {}, &Footprint::first);
  for (auto one = all.begin(); one != all.end(); ++one) {
    for (auto other = one + 1; other != all.end() && other->first < one->end; ++other) {
      if (one->part != other->part && (one->is_written || other->is_written) &&
          one->overlaps(*other)) {
        return true;
      }
    }
  }
  return false;
}

}  // namespace instep::detail
