// Why a group ended, in a form that ranks can pass on.
#pragma once

#include <cstdint>
#include <exception>
#include <string>
#include <tuple>
#include <vector>

#include "instep/errors.hpp"

namespace instep::detail {

struct Failure {
  enum class Kind : std::uint8_t { other, mismatch, peer_lost, deadlock, timeout };

  Kind kind = Kind::other;
  std::string message;
  std::vector<int> ranks = {};
  /// The first collective that cannot finish. Ranks still in an earlier one finish that.
  std::uint64_t call = 0;
  /// The same in the group's other sequence of collectives.
  std::uint64_t other_call = 0;
  /// For a deadlock, every group that the cycle runs through.
  std::vector<std::uint64_t> groups = {};

  static Failure of(const Error& error);

  [[nodiscard]] std::exception_ptr error() const;
  [[noreturn]] void raise() const { std::rethrow_exception(error()); }

  static auto fields(auto& self) {
    return std::tie(self.kind, self.message, self.ranks, self.call, self.other_call, self.groups);
  }
};

}  // namespace instep::detail
