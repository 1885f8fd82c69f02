// Puts ids in order, on one rank and in linear time.
#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace instep::detail {

/// The place of an id that has come before.
inline constexpr std::int64_t dropped = -1;

/// Writes each id's place among the distinct ids in rising order, and returns how many there are.
/// `places` may be `ids` itself.
std::size_t place_ids(std::span<const std::int64_t> ids, std::span<std::int64_t> places);

/// Why `ids`, of which `distinct` differ, are not those from 0 to `expected` - 1. Empty if they
/// are.
std::string unexpected_ids(std::span<const std::int64_t> ids, std::size_t distinct,
                           std::size_t expected);

}  // namespace instep::detail
