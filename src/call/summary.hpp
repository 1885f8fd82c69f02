// A call in words.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "instep/detail/call.hpp"
#include "instep/detail/runtime.hpp"

namespace instep::detail {

std::string_view name_of(Operation operation);

/// Plain data that is cheap to note at every call and can be put in words later, by any process.
struct Summary {
  Operation operation = Operation::barrier;
  DType dtype = DType::bytes;
  Op reduction = Op::sum;
  std::uint8_t dimensions = 0;
  std::int32_t root = 0;
  std::int64_t tag = 0;
  std::array<std::int64_t, 6> shape{};
  std::array<char, 32> label{};

  Summary() = default;
  explicit Summary(const Call& call);

  [[nodiscard]] std::string text() const;
};

/// Such as "float32[8, 4]".
std::string describe(const ConstBuffer& buffer);
/// Such as "all_reduce(sum, float32[8, 4])", or the call's label.
std::string describe(const Call& call);
/// The same, whatever the label.
std::string describe_operation(const Call& call);

/// Writes the call's C++ file and line, if it has them and they fit. Returns the length.
std::size_t write_source(const Call& call, std::span<char> room);
/// `site`, or where that is empty the call's C++ file and line.
Site with_source(Site site, const Call& call);

/// Where the user made `call`. Ask on the thread that made it, before it returns.
inline Site site_of(const Call& call) { return with_source(runtime().site(), call); }

}  // namespace instep::detail
