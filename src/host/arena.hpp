// The memory through which a group's ranks on one host pass data. It starts zeroed.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <span>

#include "call/digest.hpp"
#include "call/tuning.hpp"
#include "os/shared_memory.hpp"

namespace instep::detail {

/// What a rank posts at one step of a collective. A tiny payload shares the flag's cache line.
struct alignas(tuning::apart) Signal {
  std::atomic<std::uint64_t> step;  ///< Its number, and in the lowest bits its Sources.
  CallDigest digest;
  std::array<std::byte, 96> payload;
};

/// The place of `peer` among the ranks other than `rank`.
constexpr std::size_t index_among_peers(int rank, int peer) {
  return static_cast<std::size_t>(peer > rank ? peer - 1 : peer);
}

/// For each local rank: two signals, two stages, and a lane and a ring to each peer.
class Arena {
 public:
  /// Set by the rank that makes the arena, before any other has it.
  struct Header {
    std::uint64_t chunk_bytes;
    bool crowded;
  };

  static os::Fd create(int local_size);
  Arena(const os::Fd& file, int local_size);

  [[nodiscard]] int local_size() const { return local_size_; }
  [[nodiscard]] Header& header() const { return *reinterpret_cast<Header*>(memory_.data()); }
  [[nodiscard]] Signal& signal(int rank, std::uint64_t step) const {
    return reinterpret_cast<Signal*>(start_of(rank))[step % 2];
  }
  [[nodiscard]] std::byte* stage(int rank, std::uint64_t step) const {
    return start_of(rank) + page + ((step % 2) * tuning::stage_bytes);
  }
  [[nodiscard]] std::size_t lane_bytes() const { return lane_bytes_; }
  [[nodiscard]] std::byte* lane(int from, int to) const {
    return stage(from, 0) + (2 * tuning::stage_bytes) + (index_among_peers(from, to) * lane_bytes_);
  }
  [[nodiscard]] std::span<std::byte> ring(int from, int to) const;

  /// Whether a rank has failed while its shared buffers were on offer.
  [[nodiscard]] std::atomic<bool>& withdrawn() const {
    return *reinterpret_cast<std::atomic<bool>*>(memory_.data() + tuning::apart);
  }
  /// Whether `rank` may be writing into its peers' shared buffers.
  [[nodiscard]] std::atomic<bool>& writing(int rank) const {
    return *reinterpret_cast<std::atomic<bool>*>(start_of(rank) + (2 * sizeof(Signal)));
  }

  /// The size of the pieces of a block of `bytes`, as tuned for this host and within `room`.
  [[nodiscard]] std::size_t piece_bytes(const tuning::Cut& cut, std::size_t bytes,
                                        std::size_t room) const {
    std::size_t piece = (header().crowded ? tuning::crowded : cut).piece_of(bytes);
    if (header().chunk_bytes != 0) piece = header().chunk_bytes;
    return std::min(piece, room) / tuning::cache_line * tuning::cache_line;
  }

 private:
  static constexpr std::size_t page = 4096;

  static std::size_t ring_bytes(int local_size);
  static std::size_t stride_for(int local_size);
  [[nodiscard]] std::byte* start_of(int rank) const {
    return memory_.data() + page + (static_cast<std::size_t>(rank) * stride_);
  }

  os::Mapping memory_;
  int local_size_;
  std::size_t stride_;
  std::size_t lane_bytes_;
};

}  // namespace instep::detail
