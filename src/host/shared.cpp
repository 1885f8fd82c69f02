#include "instep/shared.hpp"

#include "os/shared_heap.hpp"

namespace instep::detail {

std::shared_ptr<std::byte> allocate_shared_bytes(std::size_t bytes) {
  return os::SharedHeap::of_this_process()->allocate(bytes);
}

}  // namespace instep::detail
