#include "host/ring_link.hpp"

#include <algorithm>
#include <bit>

#include "kernels/copy.hpp"

namespace instep::detail {

struct alignas(tuning::apart) RingLink::Consumed {
  std::atomic<std::uint64_t> slots;
  std::atomic<std::uint64_t> bytes;
};

struct alignas(tuning::apart) RingLink::Slot {
  std::atomic<std::uint64_t> stamp;  ///< The frame's number, from 1.
  Frame frame;
  std::array<std::byte, 216> body;
};

RingLink::Ring::Ring(std::span<std::byte> memory)
    : consumed(reinterpret_cast<Consumed*>(memory.data())) {
  constexpr std::size_t most_slots = 256;
  const std::size_t count = std::min(std::bit_floor(memory.size() / 4 / sizeof(Slot)), most_slots);
  slots = {reinterpret_cast<Slot*>(memory.data() + sizeof(Consumed)), count};
  data = memory.subspan(sizeof(Consumed) + slots.size_bytes());
}

RingLink::Slot& RingLink::Ring::slot(const Cursor& at) const {
  return slots[at.slots & (slots.size() - 1)];
}

std::pair<std::byte*, RingLink::Cursor> RingLink::Ring::body(const Cursor& at,
                                                             const Frame& frame) const {
  const std::size_t bytes = std::size_t{frame.payload_bytes} + frame.note_bytes;
  if (bytes <= sizeof(Slot::body)) return {slot(at).body.data(), {at.slots + 1, at.bytes}};
  const std::size_t run =
      (bytes + tuning::cache_line - 1) / tuning::cache_line * tuning::cache_line;
  const std::size_t offset = at.bytes % data.size();
  const std::size_t skipped = offset + run > data.size() ? data.size() - offset : 0;
  return {data.data() + (skipped == 0 ? offset : 0), {at.slots + 1, at.bytes + skipped + run}};
}

RingLink::RingLink(const Arena& arena, int rank, int peer, os::Doorbell& peer_bell,
                   const kernels::Kernels& kernels)
    : arena_(arena),
      peer_bell_(peer_bell),
      writer_(kernels, tuning::ring_margin),
      out_(arena.ring(rank, peer)),
      in_(arena.ring(peer, rank)) {}

// A run of up to half the ring always fits once the ring is empty, wherever the cursor stands.
std::size_t RingLink::eager_bytes() const {
  return std::min(tuning::eager_message, out_.data.size() / 4);
}

std::size_t RingLink::piece_bytes(std::size_t total) const {
  return arena_.piece_bytes(tuning::one_way, total, out_.data.size() / 3);
}

bool RingLink::has_room_until(const Cursor& end) const {
  return end.slots - known_consumed_.slots <= out_.slots.size() &&
         end.bytes - known_consumed_.bytes <= out_.data.size();
}

bool RingLink::try_send(const Packet& packet) {
  const auto [body, end] = out_.body(written_, packet.frame);
  if (!has_room_until(end)) {
    // Acquire pairs with pop(): the reader is done with what these counts cover.
    known_consumed_ = {out_.consumed->slots.load(std::memory_order_acquire),
                       out_.consumed->bytes.load(std::memory_order_acquire)};
    if (!has_room_until(end)) return false;
  }
  // The slot's first line comes last and in one go, since the reader is polling it.
  kernels::copy_bytes(std::as_bytes(std::span(packet.note)), body + packet.payload.size());
  writer_.write(packet.payload, body);
  Slot& slot = out_.slot(written_);
  slot.frame = packet.frame;
  slot.stamp.store(end.slots, std::memory_order_release);  // Publishes the frame and its body.
  written_ = end;
  peer_bell_.ring();
  // All of the next slot but the line that the reader polls.
  const auto* const next = reinterpret_cast<const std::byte*>(&out_.slot(written_));
  for (std::size_t at = tuning::cache_line; at < sizeof(Slot); at += tuning::cache_line) {
    os::prepare_to_write(next + at);
  }
  return true;
}

std::optional<Packet> RingLink::peek() {
  const Slot& slot = in_.slot(read_);
  // Acquire pairs with try_send().
  if (slot.stamp.load(std::memory_order_acquire) != read_.slots + 1) return std::nullopt;
  const std::byte* const body = in_.body(read_, slot.frame).first;
  return Packet{.frame = slot.frame,
                .payload = {body, slot.frame.payload_bytes},
                .note = {reinterpret_cast<const char*>(body + slot.frame.payload_bytes),
                         slot.frame.note_bytes}};
}

void RingLink::pop() {
  read_ = in_.body(read_, in_.slot(read_).frame).second;
  // Release: the writer may reuse the space only after it has been read.
  in_.consumed->bytes.store(read_.bytes, std::memory_order_release);
  in_.consumed->slots.store(read_.slots, std::memory_order_release);
  peer_bell_.ring();
}

}  // namespace instep::detail
