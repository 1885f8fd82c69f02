// Frames to and from a rank on another host.
#pragma once

#include <list>
#include <mutex>

#include "call/link.hpp"
#include "call/tuning.hpp"
#include "cluster/relay.hpp"

namespace instep::detail {

/// They go by the control channel. The receiver hands back credit for what it has taken, which
/// bounds what is in flight, and how long other frames can be kept waiting behind it.
class RemoteLink final : public Link {
 public:
  RemoteLink(int peer, Relay& relay, std::size_t piece_bytes)
      : peer_(peer), relay_(relay), piece_(std::min(piece_bytes, tuning::message_piece)) {}

  [[nodiscard]] std::size_t eager_bytes() const override { return tuning::eager_message; }
  [[nodiscard]] std::size_t piece_bytes(std::size_t /*total*/) const override { return piece_; }
  bool try_send(const Packet& packet) override;
  bool settled() override;
  std::optional<Packet> peek() override;
  void pop() override;

  /// On the channel's thread.
  void on_packet(std::string body);
  void on_credit(std::uint64_t bytes);

 private:
  struct Arrival {
    Frame frame;
    std::string body;
  };

  int peer_;
  Relay& relay_;
  std::size_t piece_;

  std::mutex mutex_;
  std::list<Arrival> arrivals_;
  // Bytes since the link was made.
  std::uint64_t sent_ = 0;
  std::uint64_t credited_ = 0;
  std::uint64_t end_of_last_piece_ = 0;
  std::uint64_t owed_ = 0;
};

}  // namespace instep::detail
