// Anonymous shared memory: it has no name to leave behind, and /dev/shm's size does not limit it.
#pragma once

#include <cstddef>
#include <memory>
#include <utility>

#include "os/fd.hpp"

namespace instep::os {

/// Zeroed memory of a size that nobody can change. `name` shows only in /proc.
Fd create_shared_memory(const char* name, std::size_t bytes);

/// A memory file that starts empty, and can only grow.
Fd create_growing_memory(const char* name);

/// One descriptor for each file, however many of this process's groups receive it.
std::shared_ptr<const Fd> held_once(Fd file);

/// The start of a memory file, mapped. A forked child does not inherit it.
class Mapping {
 public:
  enum class Mode : bool { read, write };

  /// All of it.
  Mapping(const Fd& file, Mode mode);
  Mapping(const Fd& file, Mode mode, std::size_t bytes);
  Mapping(Mapping&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)),
        size_(other.size_),
        generation_(other.generation_) {}
  Mapping& operator=(Mapping&&) = delete;
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] std::size_t size() const { return size_; }

 private:
  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
  unsigned generation_ = fork_generation();
};

}  // namespace instep::os
