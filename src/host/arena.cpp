#include "host/arena.hpp"

namespace instep::detail {

std::size_t Arena::ring_bytes(int local_size) {
  const std::size_t share = tuning::rings_bytes / static_cast<std::size_t>(local_size);
  return std::clamp(share / page * page, page, tuning::largest_ring);
}

std::size_t Arena::stride_for(int local_size) {
  return page + (2 * tuning::stage_bytes) + tuning::lanes_bytes +
         (static_cast<std::size_t>(local_size) * ring_bytes(local_size));
}

os::Fd Arena::create(int local_size) {
  return os::create_shared_memory(
      "instep-arena", page + (static_cast<std::size_t>(local_size) * stride_for(local_size)));
}

Arena::Arena(const os::Fd& file, int local_size)
    : memory_(file, os::Mapping::Mode::write),
      local_size_(local_size),
      stride_(stride_for(local_size)),
      lane_bytes_(tuning::lanes_bytes / static_cast<std::size_t>(std::max(1, local_size - 1)) /
                  tuning::apart * tuning::apart) {}

std::span<std::byte> Arena::ring(int from, int to) const {
  const std::size_t bytes = ring_bytes(local_size_);
  return {stage(from, 0) + (2 * tuning::stage_bytes) + tuning::lanes_bytes +
              (static_cast<std::size_t>(to) * bytes),
          bytes};
}

}  // namespace instep::detail
