// Element types and reductions.
#pragma once

#include <array>
#include <bit>
#include <complex>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <type_traits>

namespace instep {

/// `bytes` stands for any type without a name here. It and the 8-bit floats move but do not reduce.
enum class DType : std::uint8_t {
  bytes,
  boolean,
  int8,
  int16,
  int32,
  int64,
  uint8,
  uint16,
  uint32,
  uint64,
  float16,
  bfloat16,
  float32,
  float64,
  complex64,
  complex128,
  float8_e4m3fn,
  float8_e4m3fnuz,
  float8_e5m2,
  float8_e5m2fnuz,
};

/// How a reduction combines the ranks' elements.
///
/// | Op | Types |
/// |---|---|
/// | `sum`, `product` | integers (which wrap), bool (as or, and), 16- to 64-bit floats, complex |
/// | `min`, `max` | integers, bool, floats (NaN wins) |
/// | `average` | floats, complex, integers (rounded towards zero) |
/// | `bit_and`, `bit_or`, `bit_xor` | integers, bool |
enum class Op : std::uint8_t { sum, average, product, min, max, bit_and, bit_or, bit_xor };

namespace detail {

struct DTypeFacts {
  std::string_view name;
  std::size_t size;
};

// Both tables follow the order of their enumeration. The type names are PyTorch's.
inline constexpr auto dtype_facts = std::to_array<DTypeFacts>({
    {"bytes", 1},         {"bool", 1},
    {"int8", 1},          {"int16", 2},
    {"int32", 4},         {"int64", 8},
    {"uint8", 1},         {"uint16", 2},
    {"uint32", 4},        {"uint64", 8},
    {"float16", 2},       {"bfloat16", 2},
    {"float32", 4},       {"float64", 8},
    {"complex64", 8},     {"complex128", 16},
    {"float8_e4m3fn", 1}, {"float8_e4m3fnuz", 1},
    {"float8_e5m2", 1},   {"float8_e5m2fnuz", 1},
});
inline constexpr auto op_names = std::to_array<std::string_view>(
    {"sum", "average", "product", "min", "max", "bit_and", "bit_or", "bit_xor"});

constexpr std::optional<DType> dtype_named(std::string_view name) {
  for (std::size_t i = 0; i < dtype_facts.size(); ++i) {
    if (dtype_facts[i].name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

}  // namespace detail

/// The bytes of one element.
constexpr std::size_t size_of(DType dtype) {
  return detail::dtype_facts[static_cast<std::size_t>(dtype)].size;
}
constexpr std::string_view name_of(DType dtype) {
  return detail::dtype_facts[static_cast<std::size_t>(dtype)].name;
}
constexpr std::string_view name_of(Op op) { return detail::op_names[static_cast<std::size_t>(op)]; }

/// The DType of a C++ type; `bytes` for any plain data without one.
template <class Element>
constexpr DType dtype_of() {
  using T = std::remove_cv_t<Element>;
  static_assert(std::is_trivially_copyable_v<T>, "only plain data can travel between ranks");
  if constexpr (std::is_same_v<T, bool>) {
    return DType::boolean;
  } else if constexpr (std::is_integral_v<T> && sizeof(T) <= sizeof(std::int64_t)) {
    constexpr DType narrowest = std::is_signed_v<T> ? DType::int8 : DType::uint8;
    return static_cast<DType>(static_cast<int>(narrowest) + std::countr_zero(sizeof(T)));
  } else if constexpr (std::is_same_v<T, float>) {
    return DType::float32;
  } else if constexpr (std::is_same_v<T, double>) {
    return DType::float64;
  } else if constexpr (std::is_same_v<T, std::complex<float>>) {
    return DType::complex64;
  } else if constexpr (std::is_same_v<T, std::complex<double>>) {
    return DType::complex128;
  } else {
    return DType::bytes;
  }
}

}  // namespace instep
