// The collectives of one host.
#pragma once

#include <deque>

#include "host/ring_link.hpp"
#include "host/stepper.hpp"
#include "kernels/kernels.hpp"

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
    return stepper_.exchange(digest, waiter, needed);
  }

 private:
  /// How a sender lays out its stage: one lane for all, or one for each other rank.
  struct Lanes {
    std::size_t width;
    std::size_t total;
  };

  void step(const CallDigest& digest, Waiter& waiter);
  [[nodiscard]] Lanes lanes_for(const Call& call, std::size_t longest) const;

  void stream(const Call& call, const CallDigest& digest, Waiter& waiter);
  void stage(const Call& call, Lanes lanes, std::size_t round);
  [[nodiscard]] const std::byte* staged(const Call& call, int from, Lanes lanes,
                                        std::size_t round) const;
  void copy_out(const Call& call, std::size_t round);
  void reduce_out(const Call& call, Lanes lanes, std::size_t round);

  void all_reduce_in_slices(const Call& call, const CallDigest& digest, Waiter& waiter);
  void reduce_inputs(const Call& call, std::span<std::byte> output);

  const LocalRanks& local_;
  Arena arena_;
  const kernels::Kernels& kernels_;
  Position me_;
  Stepper stepper_;
  std::deque<RingLink> links_;
  std::vector<const std::byte*> inputs_;  // By local rank, for the kernel.
};

}  // namespace instep::detail
