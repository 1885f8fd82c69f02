// A call's descriptor, boiled down to three words that fit beside a flag.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>
#include <tuple>

#include "call/routes.hpp"

namespace instep::detail {

struct CallDigest {
  /// A hash of what every rank must ask for alike.
  std::uint64_t fingerprint = 0;
  /// A hash of each block that this rank sends, less one of each that it expects. Over all ranks
  /// the sum is zero if every sender and its receiver agree.
  std::uint64_t balance = 0;
  /// The bytes of the longest block that this rank sends.
  std::uint64_t longest = 0;

  /// Makes this the digest of both ranks.
  void merge(const CallDigest& other) {
    balance += other.balance;
    longest = std::max(longest, other.longest);
  }

  static auto fields(auto& self) { return std::tie(self.fingerprint, self.balance, self.longest); }
};

/// Thrown by an engine that finds that the digests do not fit together.
struct Disagreement : std::exception {};

std::uint64_t hash_with(std::uint64_t seed, std::uint64_t value);
std::uint64_t hash_with(std::uint64_t seed, std::string_view text);

/// A hash of the shape without its dimensions of size 1. All empty buffers are alike.
std::uint64_t signature_of(const ConstBuffer& buffer);

/// A collective's plain arguments, in one word.
constexpr std::uint64_t kind_of(Operation operation, DType dtype, Op reduction, int root) {
  return static_cast<std::uint64_t>(operation) | static_cast<std::uint64_t>(dtype) << 8U |
         static_cast<std::uint64_t>(reduction) << 16U | static_cast<std::uint64_t>(root) << 32U;
}

CallDigest digest_of(const Call& call, Position me);

}  // namespace instep::detail
