#pragma once

#include <cstddef>
#include <cstring>
#include <span>

namespace instep::kernels {

/// Returns the end of the copy. GCC 12's std::ranges::copy would loop instead of calling memmove.
inline std::byte* copy_bytes(std::span<const std::byte> from, std::byte* to) {
  if (!from.empty() && to != from.data()) std::memmove(to, from.data(), from.size());
  return to + from.size();
}

}  // namespace instep::kernels
