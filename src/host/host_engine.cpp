#include "host/host_engine.hpp"

#include "kernels/copy.hpp"

namespace instep::detail {
namespace {

using kernels::copy_bytes;

constexpr std::size_t widest_element = 16;

constexpr std::size_t round_up(std::size_t bytes, std::size_t unit) {
  return (bytes + unit - 1) / unit * unit;
}

/// The part of `buffer` from byte `first` on, at most `bytes` long.
template <class Byte>
std::span<Byte> part_of(const BasicBuffer<Byte>& buffer, std::size_t first, std::size_t bytes) {
  const std::size_t total = buffer.bytes();
  if (first >= total) return {};
  return {buffer.data + first, std::min(bytes, total - first)};
}

std::size_t lane_index(int from, int to) {
  return static_cast<std::size_t>(to > from ? to - 1 : to);
}

}  // namespace

HostEngine::HostEngine(const LocalRanks& local, Arena arena, Sequence sequence,
                       const kernels::Kernels& kernels)
    : local_(local),
      arena_(std::move(arena)),
      kernels_(kernels),
      me_{local.local_rank, arena_.local_size()},
      stepper_(local, arena_, sequence),
      inputs_(local.ranks.size()) {
  for (int peer = 0; peer < me_.size; ++peer) {
    links_.emplace_back(arena_, me_.rank, peer, local.status.slot(peer).bell);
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
  if (call.operation == Operation::barrier) {
    step(digest, waiter);
  } else if (call.operation == Operation::all_reduce && me_.size > 2 &&
             digest.longest >= tuning::sliced_all_reduce_from) {
    all_reduce_in_slices(call, digest, waiter);
  } else {
    stream(call, digest, waiter);
  }
}

void HostEngine::step(const CallDigest& digest, Waiter& waiter) {
  if (stepper_.exchange(digest, waiter, local_.ranks).balance != 0) throw Disagreement();
}

HostEngine::Lanes HostEngine::lanes_for(const Call& call, std::size_t longest) const {
  const auto count = static_cast<std::size_t>(sends_blocks(call.operation) ? me_.size - 1 : 1);
  std::size_t width = round_up(longest, widest_element);
  if (width > tuning::cache_line) {
    const bool one_way = only_root_sends(call.operation) || only_root_receives(call.operation);
    width = std::min(round_up(longest, tuning::cache_line),
                     arena_.piece_bytes(one_way ? tuning::one_way : tuning::two_way, longest,
                                        tuning::stage_bytes / std::max<std::size_t>(count, 1)));
  }
  return {.width = width, .total = width * count};
}

/// Each round, senders stage a piece of every block and receivers take theirs straight from there.
void HostEngine::stream(const Call& call, const CallDigest& digest, Waiter& waiter) {
  const Lanes lanes = lanes_for(call, digest.longest);
  const bool others_receive =
      me_.size > 1 && !(only_root_receives(call.operation) && me_.rank == call.root);
  bool more = true;
  for (std::size_t round = 0; more; ++round) {
    if (is_sender(call, me_.rank) && others_receive) stage(call, lanes, round);
    step(digest, waiter);
    more = false;
    for (int rank = 0; rank < me_.size; ++rank) {
      const std::size_t longest = rank == me_.rank ? digest.longest : stepper_.longest_of(rank);
      const Lanes theirs = longest == digest.longest ? lanes : lanes_for(call, longest);
      more = more || (round + 1) * theirs.width < longest;
    }
    if (!is_receiver(call, me_.rank)) continue;
    if (reduces(call.operation)) {
      reduce_out(call, lanes, round);
    } else {
      copy_out(call, round);
    }
  }
}

void HostEngine::stage(const Call& call, Lanes lanes, std::size_t round) {
  std::byte* const outbox = stepper_.outbox(lanes.total);
  const auto put = [&](const ConstBuffer& block, std::size_t lane) {
    const auto piece = part_of(block, round * lanes.width, lanes.width);
    copy_bytes(piece, outbox + (lane * lanes.width));
  };
  if (!sends_blocks(call.operation)) return put(call.input.whole(), 0);
  for (int to = 0; to < me_.size; ++to) {
    if (to != me_.rank) put(call.input.at(to, me_.size), lane_index(me_.rank, to));
  }
}

/// Where this round's piece from `from` to this rank lies.
const std::byte* HostEngine::staged(const Call& call, int from, Lanes lanes,
                                    std::size_t round) const {
  const bool blocks = sends_blocks(call.operation);
  if (from == me_.rank) {
    const ConstBuffer own = blocks ? call.input.at(from, me_.size) : call.input.whole();
    return part_of(own, round * lanes.width, lanes.width).data();
  }
  return stepper_.inbox(from, lanes.total) +
         (blocks ? lane_index(from, me_.rank) * lanes.width : 0);
}

void HostEngine::copy_out(const Call& call, std::size_t round) {
  const auto outputs = static_cast<std::size_t>(receives_blocks(call.operation) ? me_.size : 1);
  // This rank's own piece goes first, while it is in the cache and before anything overwrites it.
  for (int turn = 0, from = me_.rank; turn < me_.size; ++turn, ++from) {
    if (from == me_.size) from = 0;
    const auto block = incoming(call, me_, from);
    if (!block) continue;
    const Lanes lanes = lanes_for(call, stepper_.longest_of(from));
    const auto piece = part_of(*block, round * lanes.width, lanes.width);
    const std::byte* const source = staged(call, from, lanes, round);
    const bool is_huge = block->bytes() * outputs >= tuning::beyond_cache_from;
    if (is_huge && !piece.empty() && source != piece.data()) {
      kernels_.copy_past_cache(piece.data(), source, piece.size());
    } else {
      copy_bytes({source, piece.size()}, piece.data());
    }
  }
}

void HostEngine::reduce_out(const Call& call, Lanes lanes, std::size_t round) {
  for (int from = 0; auto& input : inputs_) input = staged(call, from++, lanes, round);
  reduce_inputs(call, part_of(call.output.whole(), round * lanes.width, lanes.width));
}

void HostEngine::reduce_inputs(const Call& call, std::span<std::byte> output) {
  const DType dtype = call.output.whole().dtype;
  kernels_.reduce({.output = output.data(),
                   .inputs = inputs_.data(),
                   .input_count = me_.size,
                   .count = output.size() / size_of(dtype),
                   .dtype = dtype,
                   .op = call.reduction,
                   .divisor = me_.size});
}

/// Each round covers one slice per rank. A step carries this round's slices to their reducers and,
/// in each rank's own lane, its result of the round before.
void HostEngine::all_reduce_in_slices(const Call& call, const CallDigest& digest, Waiter& waiter) {
  const Buffer& data = call.output.whole();
  const auto ranks = static_cast<std::size_t>(me_.size);
  const auto own = static_cast<std::size_t>(me_.rank);
  const std::size_t share = round_up((data.bytes() + ranks - 1) / ranks, tuning::cache_line);
  const std::size_t width =
      std::min(share, arena_.piece_bytes(tuning::two_way, share, tuning::stage_bytes / ranks));
  const std::size_t total = width * ranks;
  const auto slice = [&](std::size_t round, std::size_t rank) {
    return part_of(data, (round * total) + (rank * width), width);
  };
  const std::size_t rounds = (data.bytes() + total - 1) / total;
  for (std::size_t round = 0; round <= rounds; ++round) {
    for (std::size_t rank = 0; rank < ranks; ++rank) {
      const auto theirs = slice(round, rank);
      if (rank != own) copy_bytes(theirs, stepper_.outbox(total) + (rank * width));
    }
    step(digest, waiter);
    const auto mine = slice(round, own);
    for (std::size_t rank = 0; rank < ranks; ++rank) {
      const std::byte* const inbox = stepper_.inbox(static_cast<int>(rank), total);
      inputs_[rank] = rank == own ? mine.data() : inbox + (own * width);
      if (rank == own || round == 0) continue;
      const auto finished = slice(round - 1, rank);
      copy_bytes({inbox + (rank * width), finished.size()}, finished.data());
    }
    reduce_inputs(call, mine);
    copy_bytes(mine, stepper_.outbox(total) + (own * width));
  }
}

}  // namespace instep::detail
