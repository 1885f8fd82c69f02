// Every size and time that was chosen for speed. docs/benchmarks.md has the measurements.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>

namespace instep::detail::tuning {

inline constexpr std::size_t KiB = 1024;
inline constexpr std::size_t MiB = 1024 * KiB;
inline constexpr std::size_t cache_line = 64;
/// CPUs fetch cache lines in pairs, so words with different writers stand this far apart.
inline constexpr std::size_t apart = 2 * cache_line;

// Shared memory per rank: two stages, and the lanes and the message rings to all peers together.
inline constexpr std::size_t stage_bytes = 1 * MiB;
inline constexpr std::size_t lanes_bytes = 2 * MiB;
inline constexpr std::size_t rings_bytes = 3 * MiB;
inline constexpr std::size_t largest_ring = 1 * MiB;

/// A block is cut into `pieces`, but none is smaller than `least` or larger than `most`.
struct Cut {
  std::size_t pieces;
  std::size_t least;
  std::size_t most;

  [[nodiscard]] constexpr std::size_t piece_of(std::size_t bytes) const {
    return std::clamp(bytes / pieces, least, most);
  }
};

// clang-format off
//                                pieces  least      most
inline constexpr Cut two_way      {1,     128 * KiB, 128 * KiB};  // Every rank writes and reads.
inline constexpr Cut one_way      {8,     32 * KiB,  128 * KiB};  // Readers overlap the writer.
inline constexpr Cut crowded      {1,     1 * MiB,   1 * MiB};    // A step costs context switches.
// clang-format on

// Between hosts a call is cut into `chunks_per_call`, but none carries less than
// `least_chunk_a_host` for each host, or more than `network_chunk`.
inline constexpr std::size_t network_chunk = 4 * MiB;
inline constexpr std::size_t chunks_per_call = 8;
inline constexpr std::size_t least_chunk_a_host = 1 * MiB;
inline constexpr std::size_t chunks_in_flight = 3;
/// Up to here, each leader reduces a share of a chunk. More leave it to Gloo's ring, which connects
/// only neighbours.
inline constexpr std::size_t most_hosts_that_trade = 4;
// Up to here, a call's data goes by the control channel: one host's partial results, or all blocks.
inline constexpr std::size_t small_reduction = 64 * KiB;
inline constexpr std::size_t small_move = 256 * KiB;
// A large message to another host.
inline constexpr std::size_t message_piece = 256 * KiB;
inline constexpr std::size_t message_window = 4 * MiB;

/// From here on, an all-reduce gives each rank a slice to reduce.
inline constexpr std::size_t sliced_all_reduce_from = 16 * KiB;
/// From here on, a block in a shared buffer is used in place, which takes a closing step.
inline constexpr std::size_t in_place_from = 32 * KiB;
inline constexpr std::size_t crowded_in_place_from = 256 * KiB;
/// What a rank writes into its peers' buffers between two looks for their failure.
inline constexpr std::size_t in_place_piece = 1 * MiB;
/// From here on, a call's output is taken not to fit the cache, and is written past it.
inline constexpr std::size_t beyond_cache_from = 16 * MiB;

// See StageWriter. Non-temporal stores must win clearly, since they slow a near reader down.
inline constexpr std::size_t timed_run = 16 * KiB;
// A prime, so that all of a call's pieces get timed: its first ones find no reader in the way.
inline constexpr unsigned writes_between_timings = 31;
inline constexpr double stage_margin = 1.4;  // Readers overlap the writer, who sets the pace.
inline constexpr double ring_margin = 2;     // A reply waits for the reader too.

/// Up to here, a message is sent without waiting for its receive.
inline constexpr std::size_t eager_message = 16 * KiB;
/// What a rank may hold of such messages that it has not received, divided among its peers.
inline constexpr std::size_t unreceived_bytes = 64 * MiB;
inline constexpr std::size_t least_unreceived_bytes_a_peer = 1 * MiB;

// A wait spins (unless ranks outnumber cores), then yields, then sleeps from tick to tick.
inline constexpr int spins = 512;
inline constexpr std::chrono::microseconds yield_time{500};
inline constexpr std::chrono::milliseconds tick{40};
/// A connection or a store that has not answered for so long counts as lagging.
inline constexpr std::chrono::milliseconds least_lag{250};

/// Between two surveys of who waits for whom. Every rank reads every report, so it grows with them.
constexpr std::chrono::milliseconds between_inquiries(std::size_t ranks) {
  return std::chrono::milliseconds(std::max<std::size_t>(200, 6 * ranks));
}

}  // namespace instep::detail::tuning
