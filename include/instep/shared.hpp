// Memory that the other ranks of a host use in place, so that collectives need not copy it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>
#include <type_traits>
#include <utility>

namespace instep {
namespace detail {

/// Zeroed and aligned to a page; null for no bytes. Throws std::bad_alloc.
std::shared_ptr<std::byte> allocate_shared_bytes(std::size_t bytes);

}  // namespace detail

/// A zeroed, contiguous range that owns its elements, and can be moved but not copied. Any span of
/// it can be passed to any group, with the same results as for ordinary memory, and collectives use
/// it in place. Making and destroying one are local.
template <class T>
  requires std::is_trivially_copyable_v<T>
class Shared {
 public:
  using value_type = T;

  Shared() = default;
  /// `count` elements whose bytes are zero. Throws std::bad_alloc if they do not fit in memory.
  explicit Shared(std::size_t count) : count_(count) {
    if (count > SIZE_MAX / sizeof(T)) throw std::bad_array_new_length();
    memory_ = detail::allocate_shared_bytes(count * sizeof(T));
  }
  Shared(Shared&& other) noexcept
      : count_(std::exchange(other.count_, 0)), memory_(std::move(other.memory_)) {}
  Shared& operator=(Shared&& other) noexcept {
    memory_ = std::exchange(other.memory_, nullptr);
    count_ = std::exchange(other.count_, 0);
    return *this;
  }
  Shared(const Shared&) = delete;
  Shared& operator=(const Shared&) = delete;
  ~Shared() = default;

  [[nodiscard]] std::size_t size() const { return count_; }
  [[nodiscard]] bool empty() const { return count_ == 0; }
  [[nodiscard]] T* data() { return reinterpret_cast<T*>(memory_.get()); }
  [[nodiscard]] const T* data() const { return reinterpret_cast<const T*>(memory_.get()); }
  [[nodiscard]] T* begin() { return data(); }
  [[nodiscard]] const T* begin() const { return data(); }
  [[nodiscard]] T* end() { return data() + count_; }
  [[nodiscard]] const T* end() const { return data() + count_; }
  T& operator[](std::size_t index) { return data()[index]; }
  const T& operator[](std::size_t index) const { return data()[index]; }

 private:
  std::size_t count_ = 0;
  std::shared_ptr<std::byte> memory_;
};

}  // namespace instep
