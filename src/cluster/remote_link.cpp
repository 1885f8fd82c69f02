#include "cluster/remote_link.hpp"

#include <algorithm>

#include "kernels/copy.hpp"

namespace instep::detail {
namespace {

// Small enough for a socket's buffer, so that the kernel takes it all even for a stopped process.
constexpr std::size_t window_bytes = 48 * tuning::KiB;
constexpr std::size_t window_pieces = 3;
static_assert((window_bytes / 2) + tuning::eager_message + tuning::KiB < window_bytes);

std::size_t cost_of(const Frame& frame) {
  const bool is_piece = frame.kind == Frame::Kind::data;
  return sizeof frame + (is_piece ? 0 : std::size_t{frame.payload_bytes} + frame.note_bytes);
}

auto uninitialised(std::size_t bytes) {
  return std::make_shared_for_overwrite<std::byte[]>(bytes);  // NOLINT(modernize-avoid-c-arrays)
}

}  // namespace

RemoteLink::RemoteLink(int peer, Channel& channel, os::Doorbell& own_bell, std::size_t piece_bytes)
    : peer_(peer), channel_(channel), own_bell_(own_bell), piece_(piece_bytes) {}

void RemoteLink::attach(const std::shared_ptr<Network>& network) {
  const std::scoped_lock lock(mutex_);
  network_ = network;
}

bool RemoteLink::try_send(const Packet& packet) {
  const bool is_piece = packet.frame.kind == Frame::Kind::data;
  std::unique_lock lock(mutex_);
  if (in_flight_.bytes + cost_of(packet.frame) > window_bytes ||
      (is_piece && in_flight_.pieces == window_pieces)) {
    return false;
  }
  in_flight_.bytes += cost_of(packet.frame);
  in_flight_.pieces += is_piece ? 1 : 0;
  const std::shared_ptr<Network> network = network_;
  lock.unlock();

  std::string body(reinterpret_cast<const char*>(&packet.frame), sizeof packet.frame);
  if (is_piece) {
    const auto piece = uninitialised(packet.payload.size());
    kernels::copy_bytes(packet.payload, piece.get());
    outbound_.submit({.network = network,
                      .lane = message_lane,
                      .sends = {{{piece.get(), packet.payload.size()}, peer_}},
                      .receives = {},
                      .memory = piece,
                      .on_end = [this](const auto& error) {
                        if (error) channel_.report_network_error(peer_, *error);
                      }});
  } else {
    body += std::string_view(reinterpret_cast<const char*>(packet.payload.data()),
                             packet.payload.size());
    body += packet.note;
  }
  channel_.send(peer_, Topic::packet, body);
  return true;
}

bool RemoteLink::settled() {
  const std::scoped_lock lock(mutex_);
  return in_flight_.pieces == 0;
}

bool RemoteLink::on_packet(std::string_view body) {
  Frame frame;
  body.copy(reinterpret_cast<char*>(&frame), sizeof frame);
  if (body.size() != cost_of(frame)) return false;
  std::unique_lock lock(mutex_);
  // A deque keeps its elements in place as it grows and shrinks at the ends.
  Arrival& arrival = arrivals_.emplace_back(Arrival{frame, std::string(body.substr(sizeof frame))});
  if (frame.kind != Frame::Kind::data) return true;
  const auto piece = arrival.piece = uninitialised(frame.payload_bytes);
  arrival.whole = false;
  const std::shared_ptr<Network> network = network_;
  lock.unlock();
  inbound_.submit({.network = network,
                   .lane = message_lane,
                   .sends = {},
                   .receives = {{{piece.get(), frame.payload_bytes}, peer_}},
                   .memory = piece,
                   .on_end = [this, &arrival](const auto& error) {
                     if (error) channel_.report_network_error(peer_, *error);
                     const std::scoped_lock arrived(mutex_);
                     arrival.whole = !error;
                     own_bell_.ring();
                   }});
  return true;
}

bool RemoteLink::on_credit(std::string_view body) {
  const auto credit = wire::decode<Credit>(body);
  if (!credit) return false;
  const std::scoped_lock lock(mutex_);
  in_flight_.bytes -= credit->bytes;
  in_flight_.pieces -= credit->pieces;
  return true;
}

std::optional<Packet> RemoteLink::peek() {
  const std::scoped_lock lock(mutex_);
  if (arrivals_.empty() || !arrivals_.front().whole) return std::nullopt;
  const auto& [frame, body, piece, whole] = arrivals_.front();
  if (piece) return Packet{frame, {piece.get(), frame.payload_bytes}, {}};
  return Packet{frame, std::as_bytes(std::span(body)).first(frame.payload_bytes),
                std::string_view(body).substr(frame.payload_bytes)};
}

void RemoteLink::pop() {
  const std::scoped_lock lock(mutex_);
  owed_.bytes += cost_of(arrivals_.front().frame);
  owed_.pieces += arrivals_.front().piece ? 1 : 0;
  arrivals_.pop_front();
  if (owed_.pieces > 0 || owed_.bytes >= window_bytes / 2) {
    channel_.send(peer_, Topic::credit, wire::encode(std::exchange(owed_, {})));
  }
}

}  // namespace instep::detail
