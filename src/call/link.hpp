// An ordered stream of frames to and from one rank. Messages are built on it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "instep/types.hpp"

namespace instep::detail {

struct Frame {
  enum class Kind : std::uint8_t {
    message,  ///< A whole small message.
    offer,    ///< A message is waiting for its receive.
    accept,   ///< The receive of offer number `tag` is ready.
    data,     ///< The next piece of offer number `tag`.
    credit,   ///< Small messages that cost `count` have been received.
  };

  Kind kind = Kind::message;
  DType dtype = DType::bytes;
  std::uint16_t note_bytes = 0;
  std::uint32_t payload_bytes = 0;
  std::int64_t tag = 0;
  std::uint64_t count = 0;
  std::uint64_t signature = 0;
};

/// A frame and what follows it. The note says what the sender did, in case of a mismatch.
struct Packet {
  Frame frame;
  std::span<const std::byte> payload;
  std::string_view note;
};

inline constexpr std::size_t longest_note = 192;

/// One thread at a time uses a link, and it never waits. News rings the rank's own doorbell.
class Link {
 public:
  Link() = default;
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  virtual ~Link() = default;

  /// The largest message that is sent before its receive is known.
  [[nodiscard]] virtual std::size_t eager_bytes() const = 0;
  /// The size of the pieces of a message of `total` bytes.
  [[nodiscard]] virtual std::size_t piece_bytes(std::size_t total) const = 0;

  /// False if there is no room yet.
  virtual bool try_send(const Packet& packet) = 0;
  /// Whether all that was sent would arrive even if this process ended now.
  virtual bool settled() = 0;

  /// The next packet, valid until pop().
  virtual std::optional<Packet> peek() = 0;
  virtual void pop() = 0;
};

}  // namespace instep::detail
