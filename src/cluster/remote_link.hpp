// Frames to and from a rank on another host.
#pragma once

#include <deque>
#include <memory>
#include <mutex>

#include "call/link.hpp"
#include "cluster/channel.hpp"
#include "cluster/transfer_thread.hpp"

namespace instep::detail {

/// The network's lanes. Each has its own order.
inline constexpr int message_lane = 1;
constexpr int collective_lane(Sequence sequence) { return sequence == Sequence::own ? 0 : 2; }

/// Frames go by the control channel, and the pieces of large messages beside it by the network.
/// The receiver hands back credit for what it has taken, which bounds what is in flight.
class RemoteLink final : public Link {
 public:
  RemoteLink(int peer, Channel& channel, os::Doorbell& own_bell, std::size_t piece_bytes);

  void attach(const std::shared_ptr<Network>& network);

  [[nodiscard]] std::size_t eager_bytes() const override { return tuning::eager_message; }
  [[nodiscard]] std::size_t piece_bytes(std::size_t /*total*/) const override { return piece_; }
  bool try_send(const Packet& packet) override;
  bool settled() override;
  std::optional<Packet> peek() override;
  void pop() override;

  /// On the channel's thread.
  bool on_packet(std::string_view body);
  bool on_credit(std::string_view body);

 private:
  struct Credit {
    std::uint64_t bytes = 0;
    std::uint64_t pieces = 0;

    static auto fields(auto& self) { return std::tie(self.bytes, self.pieces); }
  };

  struct Arrival {
    Frame frame;
    std::string body;
    std::shared_ptr<std::byte[]> piece = nullptr;  // NOLINT(modernize-avoid-c-arrays)
    bool whole = true;
  };

  int peer_;
  Channel& channel_;
  os::Doorbell& own_bell_;
  std::size_t piece_;

  std::mutex mutex_;
  std::shared_ptr<Network> network_;
  std::deque<Arrival> arrivals_;
  Credit in_flight_;
  Credit owed_;

  // Last, so that they stop calling back before the rest goes.
  TransferThread outbound_;
  TransferThread inbound_;
};

}  // namespace instep::detail
