#include "host/in_place.hpp"

#include <cstring>

#include "diagnosis/patience.hpp"
#include "host/pieces.hpp"

namespace instep::detail {
namespace {

bool overlap(const ConstBuffer& one, const ConstBuffer& other) {
  return one.count != 0 && other.count != 0 && std::less()(one.data, other.data + other.bytes()) &&
         std::less()(other.data, one.data + one.bytes());
}

std::size_t least_bytes_in(const Arena::Header& header) {
  if (header.chunk_bytes != 0) return header.chunk_bytes;
  return header.crowded ? tuning::crowded_in_place_from : tuning::in_place_from;
}

}  // namespace

InPlace::InPlace(const LocalRanks& local, const Arena& arena, Stepper& stepper,
                 const kernels::Kernels& kernels)
    : local_(local),
      arena_(arena),
      stepper_(stepper),
      kernels_(kernels),
      me_{local.local_rank, arena.local_size()},
      least_bytes_(least_bytes_in(arena.header())),
      heaps_(local.ranks.size()),
      inputs_(local.ranks.size()),
      copies_(local.ranks.size() - 1) {}

std::size_t InPlace::offer_bytes(const Call& call) const {
  return sizeof(std::size_t) * (sends_blocks(call.operation) ? copies_.size() : 1);
}

bool InPlace::offer(const Call& call, const CallDigest& digest) {
  if (digest.longest < least_bytes_ || !sends_to_others(call, me_)) return false;
  std::byte* place = stepper_.outbox(offer_bytes(call));
  for (int to = 0; to < me_.size; ++to) {
    if (to == me_.rank) continue;
    const ConstBuffer block = block_for(call, to, me_.size);
    const auto offset = block.count == 0 ? 0 : heap_->offset_of({block.data, block.bytes()});
    if (!offset || is_overwritten(call, block)) return false;
    place = kernels::copy_bytes(std::as_bytes(std::span(&*offset, 1)), place);
    if (!sends_blocks(call.operation)) break;
  }
  return true;
}

/// Whether this rank would change `block` while a peer reads it.
bool InPlace::is_overwritten(const Call& call, const ConstBuffer& block) const {
  if (call.operation == Operation::all_reduce || !is_receiver(call, me_.rank)) return false;
  for (int from = 0; from < me_.size; ++from) {
    if (!is_sender(call, from)) continue;
    const Buffer output = block_from(call, from, me_.size);
    const bool stays = from == me_.rank && !reduces(call.operation) &&
                       output.data == block_for(call, from, me_.size).data;
    if (!stays && overlap(output, block)) return true;
  }
  return false;
}

void InPlace::finish(const Call& call, const CallDigest& digest, Waiter& waiter) {
  if (call.operation == Operation::all_reduce) {
    all_reduce(call);
  } else {
    receive_whole(kernels_, call, me_, inputs_,
                  [&](int from, std::size_t bytes) { return offered_by(from, call, bytes); });
  }
  // Relaxed, as the fence keeps it behind the reads above: if the flag is still clear, they ended
  // before any owner went on to change its buffer.
  std::atomic_thread_fence(std::memory_order_acquire);
  if (arena_.withdrawn().load(std::memory_order_relaxed)) stepper_.await_failure(waiter);
  stepper_.step(digest, waiter);
}

/// The `bytes` that `rank` has for this one.
std::byte* InPlace::offered_by(int rank, const Call& call, std::size_t bytes) {
  if (bytes == 0) return nullptr;
  const std::size_t index = sends_blocks(call.operation) ? index_among_peers(rank, me_.rank) : 0;
  std::size_t offset = 0;
  std::memcpy(&offset, stepper_.inbox(rank, offer_bytes(call)) + (index * sizeof offset),
              sizeof offset);
  std::optional<os::Mapping>& heap = heaps_[static_cast<std::size_t>(rank)];
  if (!heap || heap->size() < offset + bytes) {
    // With room to grow, since a new mapping faults all its pages in again.
    heap.emplace(*local_.peers[static_cast<std::size_t>(rank)].heap, os::Mapping::Mode::write,
                 offset + bytes + ((offset + bytes) / 2));
  }
  return heap->data() + offset;
}

/// Each rank reduces one slice from all buffers, and writes it to all.
void InPlace::all_reduce(const Call& call) {
  const Buffer& data = call.output.whole();
  const std::size_t share = slice_bytes(data.bytes(), me_.size);
  const std::size_t first = share * static_cast<std::size_t>(me_.rank);
  std::span<std::byte> rest = part_of(data, first, share);
  if (rest.empty()) return;
  for (int rank = 0; rank < me_.size; ++rank) {
    std::byte* const slice =
        rank == me_.rank ? rest.data() : offered_by(rank, call, data.bytes()) + first;
    inputs_[static_cast<std::size_t>(rank)] = slice;
    if (rank != me_.rank) copies_[index_among_peers(me_.rank, rank)] = slice;
  }
  // Sequentially consistent, like withdraw(): this rank sees the withdrawal, or is seen to write.
  arena_.writing(me_.rank).store(true);
  while (!rest.empty() && !arena_.withdrawn().load()) {
    const std::size_t bytes = std::min(rest.size(), tuning::in_place_piece);
    reduce_piece(kernels_, call, inputs_, rest.first(bytes), copies_);
    rest = rest.subspan(bytes);
    for (auto& input : inputs_) input += bytes;
    for (auto& copy : copies_) copy += bytes;
  }
  arena_.writing(me_.rank).store(false, std::memory_order_release);  // Publishes the writes.
}

void InPlace::withdraw(const Call& call) {
  arena_.withdrawn().store(true);  // Sequentially consistent; see all_reduce().
  if (call.operation != Operation::all_reduce) return;
  while (!patience::await(patience::for_a_stop, [&] { return !has_writers(); })) {
    if (heap_->make_private(call.output.whole().data)) return;
  }
}

bool InPlace::has_writers() const {
  for (int rank = 0; const LocalPeer& peer : local_.peers) {
    if (arena_.writing(rank++).load() && !peer.process.ended()) return true;
  }
  return false;
}

}  // namespace instep::detail
