#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "instep/detail/call.hpp"

namespace instep::detail {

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

  void set_buffer(const ConstBuffer& own);
  void set_label(std::string_view text) { text.copy(label.data(), label.size()); }

  [[nodiscard]] std::string text() const;
};

}  // namespace instep::detail
