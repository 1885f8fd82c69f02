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

struct RowOptions {
  std::size_t width = 1;  ///< The elements in a row.
  /// One for each row. The order is then by id, and an id is kept once, from the lowest rank.
  std::optional<std::span<const std::int64_t>> ids = {};
  std::optional<int> root = 0;             ///< With std::nullopt, every rank gets the rows.
  std::optional<std::size_t> expect = {};  ///< Demands the ids from 0 to `expect` - 1.
};

template <class T>
concept Score = std::same_as<T, float> || std::same_as<T, double> || std::same_as<T, std::int64_t>;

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
/// A rank with a bad argument throws std::invalid_argument, one without the memory
/// std::bad_alloc, and the others a RemoteError.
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

/// The `k` highest scores of all ranks, on every rank: highest first, ties to the lower id. An id
/// counts once, with its highest score. NaN is a bad argument.
template <class T, std::size_t Extent>
  requires Score<std::remove_const_t<T>>
auto top_k(Group& group, std::span<T, Extent> scores, std::span<const std::int64_t> ids,
           std::size_t k, const CallOptions& options = std::source_location::current()) {
  return detail::top_k<std::remove_const_t<T>>(group, scores, ids, k, options);
}

}  // namespace instep
