#include "host/staged.hpp"

#include "host/pieces.hpp"

namespace instep::detail {
namespace {

using kernels::copy_bytes;

constexpr std::size_t widest_element = 16;

bool is_one_way(const Call& call) {
  return only_root_sends(call.operation) || only_root_receives(call.operation);
}

/// Whether a sender's blocks lie beside its flag. Such a call's time is mostly instructions, so it
/// skips the general layout, with which it agrees.
bool is_tiny(const Call& call, std::size_t longest, int ranks) {
  const auto blocks = static_cast<std::size_t>(sends_blocks(call.operation) ? ranks - 1 : 1);
  return longest <= tuning::cache_line &&
         round_up(longest, widest_element) * blocks <= sizeof(Signal::payload);
}

std::size_t tiny_offset(const Call& call, int from, int to, std::size_t longest) {
  if (!sends_blocks(call.operation)) return 0;
  return index_among_peers(from, to) * round_up(longest, widest_element);
}

bool is_sliced(const Call& call, const CallDigest& digest, int ranks) {
  return call.operation == Operation::all_reduce && ranks > 1 &&
         digest.longest >= tuning::sliced_all_reduce_from;
}

}  // namespace

Staged::Staged(const Arena& arena, Stepper& stepper, Position me, const kernels::Kernels& kernels)
    : arena_(arena),
      stepper_(stepper),
      me_(me),
      kernels_(kernels),
      writer_(kernels, tuning::stage_margin),
      inputs_(static_cast<std::size_t>(me.size)) {}

Sources Staged::begin(const Call& call, const CallDigest& digest) {
  if (digest.longest == 0 || !sends_to_others(call, me_)) return Sources::none;
  if (is_tiny(call, digest.longest, me_.size)) {
    stage_tiny(call, digest.longest);
  } else if (is_sliced(call, digest, me_.size)) {
    stage_slices(call, slice_width(digest.longest), 0);
  } else {
    stage(call, layout_for(call, digest.longest), 0);
  }
  return Sources::arena;
}

void Staged::stage_tiny(const Call& call, std::size_t longest) {
  for (int to = 0; to < me_.size; ++to) {
    if (to == me_.rank) continue;
    copy_bytes(part_of(block_for(call, to, me_.size), 0, longest),
               stepper_.outbox(longest) + tiny_offset(call, me_.rank, to, longest));
    if (!sends_blocks(call.operation)) return;
  }
}

void Staged::finish(const Call& call, const CallDigest& digest, std::size_t longest,
                    Waiter& waiter) {
  if (is_tiny(call, longest, me_.size)) {
    return receive_whole(kernels_, call, me_, inputs_, [&](int from, std::size_t bytes) {
      return stepper_.inbox(from, bytes) +
             tiny_offset(call, from, me_.rank, stepper_.longest_of(from));
    });
  }
  if (!is_sliced(call, digest, me_.size)) return stream(call, digest, longest, waiter);
  if (me_.size == 2) return all_reduce_in_halves(call, digest, waiter);
  all_reduce_in_slices(call, digest, waiter);
}

/// Each chunk, senders stage a piece of every block and receivers take theirs straight from there.
void Staged::stream(const Call& call, const CallDigest& digest, std::size_t longest,
                    Waiter& waiter) {
  const Layout layout = layout_for(call, digest.longest);
  const auto layout_of = [&](std::size_t bytes) {
    return bytes == digest.longest ? layout : layout_for(call, bytes);
  };
  const bool swaps = layout_of(longest).in_lanes;
  for (std::size_t chunk = 0;; ++chunk) {
    if (swaps) stepper_.swap_lanes();
    bool more = false;
    for (int rank = 0; rank < me_.size; ++rank) {
      const std::size_t theirs = rank == me_.rank ? digest.longest : stepper_.longest_of(rank);
      more = more || (chunk + 1) * layout_of(theirs).width < theirs;
    }
    if (is_receiver(call, me_.rank) && reduces(call.operation)) {
      for (int from = 0; auto& input : inputs_) input = staged(call, from++, layout, chunk);
      reduce_piece(kernels_, call, inputs_,
                   part_of(call.output.whole(), chunk * layout.width, layout.width));
    } else if (is_receiver(call, me_.rank)) {
      copy_out(call, chunk);
    }
    if (!more) return;
    if (sends_to_others(call, me_)) stage(call, layout, chunk + 1);
    stepper_.step(digest, waiter);
  }
}

Staged::Layout Staged::layout_for(const Call& call, std::size_t longest) const {
  const bool blocks = sends_blocks(call.operation);
  const bool has_one_reader = blocks || me_.size == 2;
  std::size_t width = round_up(longest, widest_element);
  if (width > tuning::cache_line) {
    width =
        std::min(round_up(longest, tuning::cache_line),
                 arena_.piece_bytes(is_one_way(call) ? tuning::one_way : tuning::two_way, longest,
                                    has_one_reader ? arena_.lane_bytes() : tuning::stage_bytes));
  }
  const std::size_t total = width * static_cast<std::size_t>(blocks ? me_.size - 1 : 1);
  return {width, total, has_one_reader && total > sizeof(Signal::payload)};
}

void Staged::stage(const Call& call, Layout layout, std::size_t chunk) {
  const bool blocks = sends_blocks(call.operation);
  for (int to = 0; to < me_.size; ++to) {
    if (to == me_.rank) continue;
    const auto piece = part_of(block_for(call, to, me_.size), chunk * layout.width, layout.width);
    std::byte* const place =
        layout.in_lanes ? stepper_.lane(to)
                        : stepper_.outbox(layout.total) +
                              (blocks ? index_among_peers(me_.rank, to) * layout.width : 0);
    if (layout.in_lanes && !is_one_way(call)) {
      copy_bytes(piece, place);
    } else {
      writer_.write(piece, place);
    }
    if (!blocks) return;
  }
}

/// Where this chunk's piece from `from` to this rank lies.
const std::byte* Staged::staged(const Call& call, int from, Layout layout,
                                std::size_t chunk) const {
  if (from == me_.rank) {
    return part_of(block_for(call, from, me_.size), chunk * layout.width, layout.width).data();
  }
  if (layout.in_lanes) return stepper_.lane(from);
  return stepper_.inbox(from, layout.total) +
         (sends_blocks(call.operation) ? index_among_peers(from, me_.rank) * layout.width : 0);
}

void Staged::copy_out(const Call& call, std::size_t chunk) {
  // This rank's own piece goes first, while it is in the cache and before anything overwrites it.
  for (int turn = 0, from = me_.rank; turn < me_.size; ++turn, ++from) {
    if (from == me_.size) from = 0;
    if (!is_sender(call, from)) continue;
    const Buffer block = block_from(call, from, me_.size);
    const Layout layout = layout_for(call, stepper_.longest_of(from));
    copy_piece(kernels_, staged(call, from, layout, chunk),
               part_of(block, chunk * layout.width, layout.width),
               output_bytes(call, block, me_.size));
  }
}

std::size_t Staged::slice_width(std::size_t bytes) const {
  const std::size_t share = slice_bytes(bytes, me_.size);
  return std::min(share, arena_.piece_bytes(tuning::two_way, share,
                                            std::min(arena_.lane_bytes(), tuning::stage_bytes)));
}

/// Each chunk covers one slice for each rank.
std::span<std::byte> Staged::slice(const Call& call, std::size_t width, std::size_t chunk,
                                   int rank) const {
  const std::size_t index = (chunk * inputs_.size()) + static_cast<std::size_t>(rank);
  return part_of(call.output.whole(), index * width, width);
}

void Staged::stage_slices(const Call& call, std::size_t width, std::size_t chunk) {
  for (int rank = 0; rank < me_.size; ++rank) {
    if (rank != me_.rank) copy_bytes(slice(call, width, chunk, rank), stepper_.lane(rank));
  }
}

/// A step carries a chunk's slices to their reducers, and the results of the chunk before to all.
void Staged::all_reduce_in_slices(const Call& call, const CallDigest& digest, Waiter& waiter) {
  const std::size_t width = slice_width(digest.longest);
  for (std::size_t chunk = 0; !slice(call, width, chunk, 0).empty(); ++chunk) {
    stepper_.swap_lanes();
    const auto mine = slice(call, width, chunk, me_.rank);
    for (int rank = 0; auto& input : inputs_) {
      input = rank == me_.rank ? mine.data() : stepper_.lane(rank);
      ++rank;
    }
    reduce_piece(kernels_, call, inputs_, mine);
    writer_.write(mine, stepper_.outbox(width));
    stage_slices(call, width, chunk + 1);
    stepper_.step(digest, waiter);
    for (int rank = 0; rank < me_.size; ++rank) {
      if (rank == me_.rank) continue;
      const auto finished = slice(call, width, chunk, rank);
      copy_bytes({stepper_.inbox(rank, width), finished.size()}, finished.data());
    }
  }
}

/// With two ranks the result has one reader, and goes back in the lane that brought the slice.
void Staged::all_reduce_in_halves(const Call& call, const CallDigest& digest, Waiter& waiter) {
  const std::size_t width = slice_width(digest.longest);
  const int peer = 1 - me_.rank;
  for (std::size_t chunk = 0;; ++chunk) {
    stepper_.swap_lanes();
    const auto mine = slice(call, width, chunk, me_.rank);
    std::byte* lane = stepper_.lane(peer);
    inputs_[static_cast<std::size_t>(me_.rank)] = mine.data();
    inputs_[static_cast<std::size_t>(peer)] = lane;
    reduce_piece(kernels_, call, inputs_, mine, {&lane, 1});
    stepper_.step(digest, waiter);

    stepper_.swap_lanes();
    lane = stepper_.lane(peer);
    const auto finished = slice(call, width, chunk, peer);
    const auto next = slice(call, width, chunk + 1, peer);  // Never the longer of the two.
    if (!next.empty()) kernels_.refill(lane, finished.data(), next.data(), next.size());
    copy_bytes({lane + next.size(), finished.size() - next.size()}, finished.data() + next.size());
    if (slice(call, width, chunk + 1, 0).empty()) return;
    stepper_.step(digest, waiter);
  }
}

}  // namespace instep::detail
