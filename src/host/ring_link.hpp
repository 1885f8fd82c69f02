// Frames between two ranks of one host, through a ring in each direction.
#pragma once

#include "call/link.hpp"
#include "host/arena.hpp"
#include "host/stage_writer.hpp"
#include "os/doorbell.hpp"

namespace instep::detail {

/// Each ring has one writer and one reader, so a rank that dies holds up nobody else.
class RingLink final : public Link {
 public:
  RingLink(const Arena& arena, int rank, int peer, os::Doorbell& peer_bell,
           const kernels::Kernels& kernels);

  [[nodiscard]] std::size_t eager_bytes() const override;
  [[nodiscard]] std::size_t piece_bytes(std::size_t total) const override;
  bool try_send(const Packet& packet) override;
  bool settled() override { return true; }  // The reader's mapping outlives the writer.
  std::optional<Packet> peek() override;
  void pop() override;

 private:
  struct Consumed;
  struct Slot;

  /// Counts since the start; positions in the ring are these modulo its sizes.
  struct Cursor {
    std::uint64_t slots = 0;
    std::uint64_t bytes = 0;
  };

  /// A frame takes one slot. What does not fit beside it there goes in one run into `data`.
  struct Ring {
    explicit Ring(std::span<std::byte> memory);

    [[nodiscard]] Slot& slot(const Cursor& at) const;
    /// Where the body of the frame at `at` lies, and the cursor after that frame.
    [[nodiscard]] std::pair<std::byte*, Cursor> body(const Cursor& at, const Frame& frame) const;

    Consumed* consumed;
    std::span<Slot> slots;
    std::span<std::byte> data;
  };

  [[nodiscard]] bool has_room_until(const Cursor& end) const;

  const Arena& arena_;
  os::Doorbell& peer_bell_;
  StageWriter writer_;
  Ring out_;
  Ring in_;
  Cursor written_;
  Cursor known_consumed_;
  Cursor read_;
};

}  // namespace instep::detail
