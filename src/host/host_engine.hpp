// The collectives of one host.
#pragma once

#include <deque>

#include "host/in_place.hpp"
#include "host/ring_link.hpp"
#include "host/staged.hpp"

namespace instep::detail {

/// Its calls, links and counters use local ranks. On one host those are the group's.
class HostEngine final : public Engine {
 public:
  HostEngine(const LocalRanks& local, Arena arena, Sequence sequence,
             const kernels::Kernels& kernels);

  void run(const Call& call, Waiter& waiter) override;
  Link& link(int peer) override { return links_[static_cast<std::size_t>(peer)]; }
  std::int64_t add(int owner, int counter, std::int64_t amount, Waiter& waiter) override;

  /// One step without data, for a call that spans hosts: returns this host's digests, merged.
  CallDigest agree(const CallDigest& digest, Waiter& waiter, const Ranks& needed) {
    return stepper_.exchange(digest, Sources::none, waiter, needed).digest;
  }

 private:
  void run_from(Sources own, const Call& call, const CallDigest& digest, Waiter& waiter);

  const LocalRanks& local_;
  Arena arena_;
  Position me_;
  Stepper stepper_;
  Staged staged_;
  InPlace in_place_;
  std::deque<RingLink> links_;
};

}  // namespace instep::detail
