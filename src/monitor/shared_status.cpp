#include "monitor/shared_status.hpp"

#include "instep/errors.hpp"

namespace instep::detail {
namespace {

std::size_t bytes_for(int local_size) {
  return sizeof(GroupSlot) + (static_cast<std::size_t>(local_size) * sizeof(RankSlot));
}

}  // namespace

os::Fd SharedStatus::create(int local_size) {
  return os::create_shared_memory("instep-status", bytes_for(local_size));
}

SharedStatus::SharedStatus(const os::Fd& file, int local_size)
    : memory_(file, os::Mapping::Mode::write), local_size_(local_size) {
  if (memory_.size() != bytes_for(local_size)) {
    throw Error("the ranks of this host run different builds of instep");
  }
}

void SharedStatus::ring_all() const {
  for (auto& sequence : group().step_bells) {
    for (auto& step : sequence) step.bell.ring();
  }
  for (int rank = 0; rank < local_size_; ++rank) slot(rank).bell.ring();
}

}  // namespace instep::detail
