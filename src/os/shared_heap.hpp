// The one memory file that holds a process's shared buffers. Peers get it when they join.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "os/fd.hpp"

namespace instep::os {

std::size_t page_bytes();

/// Each block is whole pages of the file, in a mapping of its own. A forked child gets the blocks
/// as copy-on-write memory that belongs to no heap.
class SharedHeap : public std::enable_shared_from_this<SharedHeap> {
 public:
  /// The same heap for as long as a block or a caller holds it.
  static std::shared_ptr<SharedHeap> of_this_process();

  [[nodiscard]] const Fd& file() const { return file_; }

  /// Zeroed, and with all its pages in place. Throws std::bad_alloc.
  std::shared_ptr<std::byte> allocate(std::size_t bytes);

  /// Where `memory` lies in the file, if it is part of one block.
  [[nodiscard]] std::optional<std::size_t> offset_of(std::span<const std::byte> memory) const;

  /// Turns the pages that lie wholly in `memory` into ordinary memory with the same contents, which
  /// no other process can write to. The rest of their block stays shared, as other calls may be
  /// using it. False if there is no room for the copy.
  bool make_private(std::span<std::byte> memory);

 private:
  struct Extent {
    std::size_t offset;
    std::size_t bytes;
  };
  using Blocks = std::map<std::byte*, Extent, std::less<>>;
  class Forks;

  SharedHeap();

  [[nodiscard]] Blocks::const_iterator block_around(const std::byte* address) const;
  Extent reserve(std::size_t bytes);
  [[nodiscard]] bool fill(Extent extent) const;
  void release(std::byte* address, Extent extent);
  void give_back(std::vector<Extent> extents);
  [[nodiscard]] bool is_held_by_child(Extent extent) const;
  [[nodiscard]] bool drop_pages(Extent extent) const;

  Fd file_;
  unsigned generation_ = fork_generation();
  // One mutex for the process, which a fork holds, guards these.
  Blocks blocks_;
  std::map<std::size_t, std::size_t> reserved_;  // Each extent's end, by its offset.
  std::vector<Extent> inherited_;                // Freed, but still mapped by a child.
  bool has_stale_pages_ = false;                 // Some sandboxes cannot punch holes.
};

}  // namespace instep::os
