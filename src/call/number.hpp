// The numbers of a group's collectives.
#pragma once

#include <array>
#include <cstdint>

#include "instep/detail/call.hpp"

namespace instep::detail {

/// Twice the call's place in its sequence, counted from 1, plus the sequence. 0 is no collective.
using CallNumber = std::uint64_t;

template <class T>
using PerSequence = std::array<T, 2>;

constexpr std::size_t index_of(Sequence sequence) { return static_cast<std::size_t>(sequence); }
constexpr std::size_t sequence_of(CallNumber call) { return call % 2; }
constexpr std::size_t other_sequence_of(CallNumber call) { return 1 - sequence_of(call); }
constexpr std::uint64_t place_of(CallNumber call) { return call / 2; }
constexpr CallNumber number_of(std::size_t sequence, std::uint64_t place) {
  return (2 * place) + sequence;
}

}  // namespace instep::detail
