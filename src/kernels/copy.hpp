#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

namespace instep::kernels {

/// Returns the end of the copy. GCC 12's std::ranges::copy would loop instead of calling memmove.
inline std::byte* copy_bytes(std::span<const std::byte> from, std::byte* to) {
  // Above `short_copy`, glibc may use `rep movsb`. On Zen 3 that is 20 times slower if the target
  // lies just past the source within a page, as a large block from malloc does past shared memory.
  constexpr std::size_t short_copy = 2048;
  constexpr std::size_t page = 4096;
  constexpr std::size_t just_past = 32;
  const std::size_t bytes = from.size();
  const std::uintptr_t ahead =
      reinterpret_cast<std::uintptr_t>(to) - reinterpret_cast<std::uintptr_t>(from.data());
  if (bytes > short_copy && ahead % page != 0 && ahead % page < just_past && ahead >= bytes) {
    for (std::size_t done = 0; done < bytes; done += short_copy) {
      std::memmove(to + done, from.data() + done, std::min(short_copy, bytes - done));
    }
  } else if (bytes != 0 && ahead != 0) {
    std::memmove(to, from.data(), bytes);
  }
  return to + bytes;
}

}  // namespace instep::kernels
