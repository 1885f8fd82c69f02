#include "os/huge_pages.hpp"

#include <sys/mman.h>

#include <new>

namespace instep::os {
namespace {

constexpr std::size_t huge_page = std::size_t{2} << 20U;

bool is_mapped(std::size_t bytes) { return bytes >= 2 * huge_page; }

/// The kernel aligns a mapping to huge pages only if its length is a multiple of them.
std::size_t mapped_length(std::size_t bytes) {
  return (bytes + huge_page - 1) / huge_page * huge_page;
}

}  // namespace

void prefer_huge_pages(std::span<std::byte> memory) {
  void* first = memory.data();
  std::size_t bytes = memory.size();
  if (is_mapped(bytes) && std::align(huge_page, huge_page, first, bytes) != nullptr) {
    ::madvise(first, bytes / huge_page * huge_page, MADV_HUGEPAGE);
  }
}

void ScratchDeleter::operator()(void* memory) const {
  if (is_mapped(bytes)) {
    ::munmap(memory, mapped_length(bytes));
  } else {
    ::operator delete(memory);
  }
}

std::unique_ptr<void, ScratchDeleter> allocate_scratch(std::size_t bytes) {
  if (!is_mapped(bytes)) return {::operator new(bytes), {bytes}};
  const std::size_t length = mapped_length(bytes);
  void* const memory =
      ::mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  prefer_huge_pages({static_cast<std::byte*>(memory), length});
  return {memory, {bytes}};
}

}  // namespace instep::os
