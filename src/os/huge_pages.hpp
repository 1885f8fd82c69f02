// Large private memory in 2 MiB pages: far fewer faults to fill it, and TLB misses to jump in it.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <type_traits>

namespace instep::os {

/// A hint for memory that is about to be written in full. The kernel may ignore it.
void prefer_huge_pages(std::span<std::byte> memory);

struct ScratchDeleter {
  std::size_t bytes = 0;
  void operator()(void* memory) const;
};

std::unique_ptr<void, ScratchDeleter> allocate_scratch(std::size_t bytes);

/// An uninitialised array. A large one goes back to the system as soon as it is destroyed.
template <class T>
  requires std::is_trivial_v<T>
class Scratch {
 public:
  Scratch() = default;
  explicit Scratch(std::size_t count) : memory_(allocate_scratch(count * sizeof(T))) {}

  [[nodiscard]] std::span<T> span() const {
    return {static_cast<T*>(memory_.get()), memory_ ? memory_.get_deleter().bytes / sizeof(T) : 0};
  }

 private:
  std::unique_ptr<void, ScratchDeleter> memory_;
};

}  // namespace instep::os
