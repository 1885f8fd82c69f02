// Turns the small records that ranks tell each other into bytes and back.
#pragma once

#include <cstdint>

#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>

namespace instep::detail::wire {

/// A record lists its members: `static auto fields(auto& self) { return std::tie(self.a); }`.
template <class T>
concept Record = requires(T& value) { T::fields(value); };

template <class T>
concept Scalar = std::is_arithmetic_v<T> || std::is_enum_v<T>;

template <class T>
void put(std::string& bytes, const T& value) {
  if constexpr (Record<T>) {
    std::apply([&](const auto&... field) { (put(bytes, field), ...); }, T::fields(value));
  } else if constexpr (Scalar<T>) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
  } else {
    put(bytes, static_cast<std::uint32_t>(value.size()));
    for (const auto& item : value) put(bytes, item);
  }
}

template <class T>
bool take(std::string_view& bytes, T& value) {
  if constexpr (Record<T>) {
    return std::apply([&](auto&... field) { return (take(bytes, field) && ...); },
                      T::fields(value));
  } else if constexpr (std::is_same_v<T, bool>) {
    std::uint8_t byte = 0;
    const bool taken = take(bytes, byte);
    value = byte != 0;
    return taken;
  } else if constexpr (Scalar<T>) {
    if (bytes.size() < sizeof value) return false;
    bytes.remove_prefix(bytes.copy(reinterpret_cast<char*>(&value), sizeof value));
    return true;
  } else {
    std::uint32_t count = 0;
    if (!take(bytes, count) || count > bytes.size()) return false;
    value.resize(count);
    for (auto& item : value) {
      if (!take(bytes, item)) return false;
    }
    return true;
  }
}

template <class T>
std::string encode(const T& value) {
  std::string bytes;
  put(bytes, value);
  return bytes;
}

/// Empty if the bytes are too few for a T.
template <class T>
std::optional<T> decode(std::string_view bytes) {
  T value{};
  return take(bytes, value) ? std::optional(std::move(value)) : std::nullopt;
}

}  // namespace instep::detail::wire
