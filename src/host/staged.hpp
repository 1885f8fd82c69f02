// Collectives on ordinary memory, which passes through the arena piece by piece.
#pragma once

#include "host/stage_writer.hpp"
#include "host/stepper.hpp"

namespace instep::detail {

class Staged {
 public:
  Staged(const Arena& arena, Stepper& stepper, Position me, const kernels::Kernels& kernels);

  /// Writes this rank's data for the call's first step, if it has any.
  Sources begin(const Call& call, const CallDigest& digest);
  /// After that step. `longest` is the longest block of any rank.
  void finish(const Call& call, const CallDigest& digest, std::size_t longest, Waiter& waiter);

 private:
  /// How a sender lays out its pieces: one for all, or one for each other rank.
  struct Layout {
    std::size_t width;
    std::size_t total;
    bool in_lanes;  ///< Or else in its outbox.
  };

  void stage_tiny(const Call& call, std::size_t longest);

  void stream(const Call& call, const CallDigest& digest, std::size_t longest, Waiter& waiter);
  [[nodiscard]] Layout layout_for(const Call& call, std::size_t longest) const;
  void stage(const Call& call, Layout layout, std::size_t chunk);
  [[nodiscard]] const std::byte* staged(const Call& call, int from, Layout layout,
                                        std::size_t chunk) const;
  void copy_out(const Call& call, std::size_t chunk);

  [[nodiscard]] std::size_t slice_width(std::size_t bytes) const;
  [[nodiscard]] std::span<std::byte> slice(const Call& call, std::size_t width, std::size_t chunk,
                                           int rank) const;
  void stage_slices(const Call& call, std::size_t width, std::size_t chunk);
  void all_reduce_in_slices(const Call& call, const CallDigest& digest, Waiter& waiter);
  void all_reduce_in_halves(const Call& call, const CallDigest& digest, Waiter& waiter);

  const Arena& arena_;
  Stepper& stepper_;
  Position me_;
  const kernels::Kernels& kernels_;
  StageWriter writer_;
  std::vector<const std::byte*> inputs_;  // By local rank, for the kernel.
};

}  // namespace instep::detail
