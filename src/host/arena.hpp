// The memory that a group's ranks on one host share. Zeroed memory is its starting state.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "call/engine.hpp"
#include "diagnosis/report.hpp"
#include "host/shared_box.hpp"
#include "call/tuning.hpp"
#include "os/shared_memory.hpp"

namespace instep::detail {

// CPUs fetch cache lines in pairs, so words with different writers stand this far apart.
inline constexpr std::size_t apart = 2 * tuning::cache_line;

/// What a rank posts at one step of a collective. A tiny payload shares the flag's cache line.
struct alignas(apart) Signal {
  std::atomic<std::uint64_t> step;
  Pledge pledge;
  std::array<std::byte, 96> payload;
};

/// One rank's part. Only that rank writes here, except to ring its bell or to count.
struct Seat {
  std::array<Signal, 2> signals;  ///< By the parity of the step.
  alignas(apart) os::Doorbell bell;
  alignas(apart) std::atomic<std::uint64_t> asked;  ///< How many collectives it has asked for.
  alignas(apart) std::array<std::atomic<std::int64_t>, counters_per_rank> counters;
  alignas(apart) std::atomic<bool> left;
  Identity identity;
  SharedBox<8 * tuning::KiB> farewell;
  SharedBox<32 * tuning::KiB> failure;
  SharedBox<128 * tuning::KiB> account;
};

struct Header {
  // Set by the rank that makes the arena, before any other has it.
  std::uint64_t chunk_bytes;
  bool crowded;

  /// The first collective that cannot finish, inverted so that zero means none.
  std::atomic<std::uint64_t> inverse_failed_call;
  std::atomic<std::uint64_t> disputed_call;
  std::atomic<int> first_to_fail;  ///< One more than the seat that holds the cause.
  std::atomic<bool> messages_failed;

  struct alignas(apart) StepBell {
    os::Doorbell bell;
  };
  std::array<StepBell, 2>
      step_bells;  ///< By parity, so that an old step wakes nobody in a new one.
};

class Arena {
 public:
  static os::Fd create(int seats);

  Arena(const os::Fd& file, int seats);

  [[nodiscard]] int seats() const { return seats_; }
  [[nodiscard]] Header& header() const { return *reinterpret_cast<Header*>(memory_.data()); }
  [[nodiscard]] Seat& seat(int index) const { return *reinterpret_cast<Seat*>(start_of(index)); }

  [[nodiscard]] std::byte* stage(int index, std::uint64_t step) const {
    return start_of(index) + seat_bytes + ((step % 2) * tuning::stage_bytes);
  }

  [[nodiscard]] std::span<std::byte> ring(int from, int to) const;

  /// The size of the pieces of a block of `bytes`, as tuned for this host and within `room`.
  [[nodiscard]] std::size_t piece_bytes(const tuning::Cut& cut, std::size_t bytes,
                                        std::size_t room) const {
    std::size_t piece = (header().crowded ? tuning::crowded : cut).piece_of(bytes);
    if (header().chunk_bytes != 0) piece = header().chunk_bytes;
    return std::min(piece, room) / tuning::cache_line * tuning::cache_line;
  }

  /// Wakes every rank, whatever it waits for.
  void ring_all() const;

 private:
  static constexpr std::size_t page = 4096;
  static constexpr std::size_t seat_bytes = (sizeof(Seat) + page - 1) / page * page;
  static_assert(sizeof(Header) <= page);

  static std::size_t ring_bytes(int seats);
  static std::size_t stride_for(int seats);

  [[nodiscard]] std::byte* start_of(int index) const {
    return memory_.data() + page + (static_cast<std::size_t>(index) * stride_);
  }

  os::Mapping memory_;
  int seats_;
  std::size_t stride_;
};

}  // namespace instep::detail
