// Collectives on shared buffers, which ranks read and write where they lie.
#pragma once

#include <optional>

#include "host/stepper.hpp"
#include "kernels/kernels.hpp"
#include "os/shared_heap.hpp"

namespace instep::detail {

/// At the first step each sender offers its blocks, as offsets in its heap. A closing step keeps
/// them from being changed or freed while a peer uses them. Only all-reduce writes to a peer,
/// and only to pages that lie wholly in the peer's buffer, which that peer can take back.
class InPlace {
 public:
  InPlace(const LocalRanks& local, const Arena& arena, Stepper& stepper,
          const kernels::Kernels& kernels);

  /// Writes the offer for the call's first step. False if this rank's data must be staged.
  bool offer(const Call& call, const CallDigest& digest);
  /// After that step, if every sender has made an offer.
  void finish(const Call& call, const CallDigest& digest, Waiter& waiter);
  /// For a rank whose call fails after an offer. From its return on, no peer writes to the call's
  /// buffers, or succeeds with what it reads there.
  void withdraw(const Call& call);

 private:
  [[nodiscard]] std::size_t offer_bytes(const Call& call) const;
  std::byte* offered_by(int rank, const Call& call, std::size_t bytes);
  void all_reduce(const Call& call);
  void reduce_slice(const Call& call, std::size_t first, std::span<std::byte> rest);
  void point_at(const Call& call, std::size_t offset);
  [[nodiscard]] bool has_writers() const;

  const LocalRanks& local_;
  const Arena& arena_;
  Stepper& stepper_;
  const kernels::Kernels& kernels_;
  Position me_;
  std::size_t least_bytes_;
  std::shared_ptr<os::SharedHeap> heap_ = os::SharedHeap::of_this_process();
  std::vector<std::optional<os::Mapping>> heaps_;  // The peers', as far as they have been used.
  std::vector<const std::byte*> inputs_;           // By local rank, for the kernel.
  std::vector<std::byte*> copies_;
  // The results at the two ends of an all-reduce's buffer, until the closing step.
  std::vector<std::byte> head_;
  std::vector<std::byte> tail_;
};

}  // namespace instep::detail
