#include "host/host_engine.hpp"

namespace instep::detail {

HostEngine::HostEngine(const LocalRanks& local, Arena arena, Sequence sequence,
                       const kernels::Kernels& kernels)
    : local_(local),
      arena_(std::move(arena)),
      me_{local.local_rank, arena_.local_size()},
      stepper_(local, arena_, sequence),
      staged_(arena_, stepper_, me_, kernels),
      in_place_(local, arena_, stepper_, kernels) {
  for (int peer = 0; peer < me_.size; ++peer) {
    links_.emplace_back(arena_, me_.rank, peer, local.status.slot(peer).bell, kernels);
  }
}

std::int64_t HostEngine::add(int owner, int counter, std::int64_t amount, Waiter& /*waiter*/) {
  // Relaxed: a counter hands out numbers, and guards no data.
  return local_.status.slot(owner)
      .counters.at(static_cast<std::size_t>(counter))
      .fetch_add(amount, std::memory_order_relaxed);
}

void HostEngine::run(const Call& call, Waiter& waiter) {
  const CallDigest digest = digest_of(call, me_);
  if (call.operation == Operation::barrier) return stepper_.step(digest, waiter);
  if (!in_place_.offer(call, digest)) {
    return run_from(staged_.begin(call, digest), call, digest, waiter);
  }
  try {
    run_from(Sources::buffers, call, digest, waiter);
  } catch (...) {
    in_place_.withdraw(call);
    throw;
  }
}

/// The first step checks the call, and tells all ranks how the data will move.
void HostEngine::run_from(Sources own, const Call& call, const CallDigest& digest, Waiter& waiter) {
  const auto [all, sources] = stepper_.exchange(digest, own, waiter, local_.ranks);
  if (all.balance != 0) throw Disagreement();
  if (sources == Sources::buffers) return in_place_.finish(call, digest, waiter);
  if (sources == Sources::mixed) {
    staged_.begin(call, digest);
    stepper_.step(digest, waiter);
  }
  staged_.finish(call, digest, all.longest, waiter);
}

}  // namespace instep::detail
