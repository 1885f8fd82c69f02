#include "host/arena.hpp"

#include "instep/errors.hpp"

namespace instep::detail {

std::size_t Arena::ring_bytes(int seats) {
  const std::size_t share = tuning::rings_bytes / static_cast<std::size_t>(seats);
  return std::clamp(share / page * page, page, tuning::largest_ring);
}

std::size_t Arena::stride_for(int seats) {
  return seat_bytes + (2 * tuning::stage_bytes) +
         (static_cast<std::size_t>(seats) * ring_bytes(seats));
}

os::Fd Arena::create(int seats) {
  return os::create_shared_memory("instep-arena",
                                  page + (static_cast<std::size_t>(seats) * stride_for(seats)));
}

Arena::Arena(const os::Fd& file, int seats)
    : memory_(file, os::Mapping::Mode::write), seats_(seats), stride_(stride_for(seats)) {
  if (memory_.data() + memory_.size() != start_of(seats)) {
    throw Error("the ranks of this host run different builds of instep");
  }
}

std::span<std::byte> Arena::ring(int from, int to) const {
  const std::size_t bytes = ring_bytes(seats_);
  return {stage(from, 0) + (2 * tuning::stage_bytes) + (static_cast<std::size_t>(to) * bytes),
          bytes};
}

void Arena::ring_all() const {
  for (auto& step : header().step_bells) step.bell.ring();
  for (int index = 0; index < seats_; ++index) seat(index).bell.ring();
}

}  // namespace instep::detail
