#include "host/in_place.hpp"

#include <cstring>

#include "diagnosis/patience.hpp"
#include "host/pieces.hpp"

namespace instep::detail {
namespace {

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
    if (!offset) return false;
    place = kernels::copy_bytes(std::as_bytes(std::span(&*offset, 1)), place);
    if (!sends_blocks(call.operation)) break;
  }
  return true;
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
  if (call.operation != Operation::all_reduce) return;
  const Buffer& data = call.output.whole();
  kernels::copy_bytes(head_, data.data);
  kernels::copy_bytes(tail_, data.data + data.bytes() - tail_.size());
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

/// Sets the kernel's inputs and copies to that place in each rank's buffer.
void InPlace::point_at(const Call& call, std::size_t offset) {
  const Buffer& data = call.output.whole();
  for (int rank = 0; rank < me_.size; ++rank) {
    std::byte* const place =
        (rank == me_.rank ? data.data : offered_by(rank, call, data.bytes())) + offset;
    inputs_[static_cast<std::size_t>(rank)] = place;
    if (rank != me_.rank) copies_[index_among_peers(me_.rank, rank)] = place;
  }
}

/// Each rank reduces one slice from all buffers, and writes it to all. At the two ends some rank's
/// page may also hold other data, so each rank reduces those for itself.
void InPlace::all_reduce(const Call& call) {
  const Buffer& data = call.output.whole();
  const std::size_t page = os::page_bytes();
  std::size_t head = 0;
  std::size_t tail = 0;
  point_at(call, 0);
  for (const std::byte* buffer : inputs_) {
    const std::size_t within = reinterpret_cast<std::uintptr_t>(buffer) % page;
    head = std::max(head, (page - within) % page);
    tail = std::max(tail, (within + data.bytes()) % page);
  }
  const std::size_t first = std::min(round_up(head, tuning::cache_line), data.bytes());
  const std::size_t inner = data.bytes() - std::min(tail, data.bytes());
  const std::size_t end = std::max(first, inner - (inner % tuning::cache_line));
  head_.resize(first);
  tail_.resize(data.bytes() - end);
  if (!head_.empty()) reduce_piece(kernels_, call, inputs_, head_);
  point_at(call, end);
  if (!tail_.empty()) reduce_piece(kernels_, call, inputs_, tail_);

  const std::size_t each = slice_bytes(end - first, me_.size);
  const std::size_t own = std::min(end, first + (each * static_cast<std::size_t>(me_.rank)));
  reduce_slice(call, own, {data.data + own, std::min(each, end - own)});
}

void InPlace::reduce_slice(const Call& call, std::size_t first, std::span<std::byte> rest) {
  point_at(call, first);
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
  const Buffer& data = call.output.whole();
  while (!patience::await(patience::for_a_stop, [&] { return !has_writers(); })) {
    if (heap_->make_private({data.data, data.bytes()})) return;
  }
}

bool InPlace::has_writers() const {
  for (int rank = 0; const LocalPeer& peer : local_.peers) {
    if (arena_.writing(rank++).load() && !peer.process.ended()) return true;
  }
  return false;
}

}  // namespace instep::detail
