// Tells whether a repeated piece agrees with the first, whose volume may be long gone.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <utility>

namespace instep::detail {

/// A few numbers that stand for an array. Random weighted sums keep distances, roughly.
class Sketch {
 public:
  /// For integers, which must be equal.
  explicit Sketch(std::span<const std::byte> bytes);
  /// For float or double. Arrays agree if they differ by less than about `tolerance` of their norm,
  /// and have NaN and infinities in the same places.
  template <class T>
  Sketch(std::span<const T> values, float tolerance);

  [[nodiscard]] bool agrees_with(const Sketch& other) const;

 private:
  static constexpr std::size_t columns = 16;

  template <class T>
  void measure(std::span<const T> values);

  std::array<double, columns> sums_ = {};
  double norm_ = 0;
  double slack_ = 0;
  std::size_t hash_ = 0;  ///< Of what must be equal.
};

class Sketches {
 public:
  /// Keeps the first sketch of each piece, and compares later ones with it.
  bool agrees_with_first(std::size_t volume, std::int64_t index, const Sketch& sketch) {
    const auto [first, is_new] = first_.try_emplace({volume, index}, sketch);
    return is_new || first->second.agrees_with(sketch);
  }

 private:
  std::map<std::pair<std::size_t, std::int64_t>, Sketch> first_;
};

}  // namespace instep::detail
