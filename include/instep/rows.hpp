// Rows whose number differs by rank: gathering them in order, and finding the best.
#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <optional>
#include <source_location>
#include <span>
#include <type_traits>
#include <vector>

#include "instep/group.hpp"

namespace instep {

/// How gather_rows() orders its rows, and who gets them.
struct RowOptions {
  std::size_t width = 1;  ///< The elements in a row; the same on every rank.
  /// One for each row, of any values. The order is then by id, and an id is kept once: its first
  /// row on the lowest rank. A rank without rows may leave them out.
  std::optional<std::span<const std::int64_t>> ids = {};
  std::optional<int> root = 0;  ///< The rank that gets the rows, or std::nullopt for all.
  /// Demands exactly the ids from 0 to `expect` - 1, or so many rows if there are no ids. If that
  /// is not met, every rank throws std::invalid_argument, and the group stays usable.
  std::optional<std::size_t> expect = {};
};

/// The types of score that top_k() takes.
template <class T>
concept Score = std::same_as<T, float> || std::same_as<T, double> || std::same_as<T, std::int64_t>;

/// An entry of top_k()'s result.
template <Score T>
struct Scored {
  T score;
  std::int64_t id;

  bool operator==(const Scored&) const = default;
};

namespace detail {

/// `room` makes the result, given its number of bytes.
void gather_rows(Group& group, ConstBuffer rows, std::size_t element_bytes, const RowOptions& how,
                 const std::function<Buffer(std::size_t)>& room, const CallOptions& options);

template <Score T>
std::vector<Scored<T>> top_k(Group& group, std::span<const T> scores,
                             std::span<const std::int64_t> ids, std::size_t k,
                             const CallOptions& options);

}  // namespace detail

/// All ranks' rows, one after another, in rank order or by id. Off the root the result is empty.
/// `rows` is a flat span of any trivially copyable type.
///
/// ```cpp
/// auto whole = instep::gather_rows(world, std::span(rows), {.width = 3, .ids = ids});
/// ```
///
/// A rank with a bad argument throws std::invalid_argument, one without the memory std::bad_alloc,
/// and the others a RemoteError. It is a MismatchError if ranks differ in type, `width`, `root` or
/// `expect`, or if only some pass ids.
template <class T, std::size_t Extent>
auto gather_rows(Group& group, std::span<T, Extent> rows, const RowOptions& how = {},
                 const CallOptions& options = std::source_location::current()) {
  std::vector<std::remove_const_t<T>> whole;
  const auto room = [&](std::size_t bytes) -> Buffer {
    whole.resize(bytes / sizeof(T));
    return std::span(whole);
  };
  detail::gather_rows(group, rows, sizeof(T), how, room, options);
  return whole;
}

/// The `k` highest scores of all ranks, as a `std::vector<Scored<T>>` on every rank: highest first,
/// ties to the lower id, and fewer if there are fewer ids. An id counts once, with its highest
/// score. Errors are those of gather_rows(): NaN is a bad argument, and ranks must agree on `k`.
///
/// ```cpp
/// for (const auto& [score, id] : instep::top_k(world, std::span(scores), ids, 10)) { ... }
/// ```
template <class T, std::size_t Extent>
  requires Score<std::remove_const_t<T>>
auto top_k(Group& group, std::span<T, Extent> scores, std::span<const std::int64_t> ids,
           std::size_t k, const CallOptions& options = std::source_location::current()) {
  return detail::top_k<std::remove_const_t<T>>(group, scores, ids, k, options);
}

}  // namespace instep
