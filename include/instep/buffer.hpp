// Views of the caller's memory. They own nothing.
#pragma once

#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>
#include <stdexcept>
#include <type_traits>
#include <utility>
#include <vector>

#include "instep/types.hpp"

namespace instep {

/// Contiguous elements: a `std::span` of any trivially copyable type, or
/// `Buffer(pointer, count, dtype, shape)` for types that C++20 lacks, such as DType::bfloat16.
/// A `shape` is optional, and is only compared between ranks.
template <class Byte>
struct BasicBuffer {
  using Void = std::conditional_t<std::is_const_v<Byte>, const void, void>;

  Byte* data = nullptr;
  std::size_t count = 0;
  DType dtype = DType::bytes;
  std::span<const std::int64_t> shape;

  BasicBuffer() = default;

  BasicBuffer(Void* first, std::size_t elements, DType type,
              std::span<const std::int64_t> dimensions = {})
      : data(static_cast<Byte*>(first)), count(elements), dtype(type), shape(dimensions) {}

  template <class T, std::size_t Extent>
    requires std::is_convertible_v<T*, Void*>
  BasicBuffer(std::span<T, Extent> values)
      : BasicBuffer(values.data(), values.size_bytes() / size_of(dtype_of<T>()), dtype_of<T>()) {}

  template <class Other>
    requires(std::is_const_v<Byte> && !std::is_const_v<Other>)
  BasicBuffer(const BasicBuffer<Other>& other)
      : BasicBuffer(other.data, other.count, other.dtype, other.shape) {}

  [[nodiscard]] std::size_t bytes() const { return count * size_of(dtype); }

  [[nodiscard]] BasicBuffer slice(std::size_t first, std::size_t elements) const {
    return {data + (first * size_of(dtype)), elements, dtype};
  }
};

/// Data that a call may write.
using Buffer = BasicBuffer<std::byte>;
/// An input.
using ConstBuffer = BasicBuffer<const std::byte>;

/// One block for each rank, in rank order: a span to split evenly, `Blocks(span, counts)`, or a
/// `std::vector<Buffer>`.
template <class Byte>
class BasicBlocks {
 public:
  using Block = BasicBuffer<Byte>;

  BasicBlocks() = default;

  /// Equal blocks that lie one after another.
  template <class Whole>
    requires std::is_convertible_v<Whole, Block>
  BasicBlocks(const Whole& whole) : whole_(whole) {}

  /// Blocks of `counts` elements that lie one after another.
  template <class T, std::size_t Extent>
  BasicBlocks(std::span<T, Extent> whole, std::span<const std::size_t> counts) {
    if (std::reduce(counts.begin(), counts.end()) != whole.size()) {
      throw std::invalid_argument("counts do not add up to the size of their buffer");
    }
    whole_.dtype = dtype_of<T>();
    for (std::size_t first = 0; const std::size_t count : counts) {
      listed_.emplace_back(whole.subspan(first, count));
      first += count;
    }
  }

  /// Blocks of any size, anywhere.
  BasicBlocks(std::vector<Block> blocks) : listed_(std::move(blocks)) {
    if (!listed_.empty()) whole_.dtype = listed_.front().dtype;
  }

  [[nodiscard]] const Block& whole() const { return whole_; }
  [[nodiscard]] const std::vector<Block>& listed() const { return listed_; }

  [[nodiscard]] Block at(int rank, int ranks) const {
    const auto index = static_cast<std::size_t>(rank);
    if (!listed_.empty()) return listed_[index];
    const std::size_t each = whole_.count / static_cast<std::size_t>(ranks);
    return whole_.slice(index * each, each);
  }

 private:
  Block whole_;
  std::vector<Block> listed_;
};

/// Blocks that a call writes.
using Blocks = BasicBlocks<std::byte>;
/// Blocks of input; a list of them is a `std::vector<ConstBuffer>`.
using ConstBlocks = BasicBlocks<const std::byte>;

}  // namespace instep
