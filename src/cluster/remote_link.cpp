#include "cluster/remote_link.hpp"

namespace instep::detail {
namespace {

// Small messages count as sent at once. So few fit a socket's buffer, even that of a stopped peer.
constexpr std::size_t small_window = 48 * tuning::KiB;
static_assert((small_window / 2) + tuning::eager_message + tuning::KiB < small_window);

std::size_t cost_of(const Frame& frame) {
  return sizeof frame + frame.payload_bytes + frame.note_bytes;
}

}  // namespace

bool RemoteLink::try_send(const Packet& packet) {
  const bool is_piece = packet.frame.kind == Frame::Kind::data;
  std::unique_lock lock(mutex_);
  const std::uint64_t counts_from = is_piece ? credited_ : std::max(credited_, end_of_last_piece_);
  const std::uint64_t end = sent_ + cost_of(packet.frame);
  if (end - counts_from > (is_piece ? tuning::message_window : small_window)) return false;
  sent_ = end;
  if (is_piece) end_of_last_piece_ = end;
  lock.unlock();

  std::string head(reinterpret_cast<const char*>(&packet.frame), sizeof packet.frame);
  relay_.send(peer_, Topic::packet, head.append(packet.note),
              {reinterpret_cast<const char*>(packet.payload.data()), packet.payload.size()});
  return true;
}

bool RemoteLink::settled() {
  const std::scoped_lock lock(mutex_);
  return credited_ >= end_of_last_piece_;
}

void RemoteLink::on_packet(std::string body) {
  Frame frame;
  body.copy(reinterpret_cast<char*>(&frame), sizeof frame);
  if (body.size() != cost_of(frame)) throw std::length_error("a message has the wrong length");
  const std::scoped_lock lock(mutex_);
  arrivals_.push_back({frame, std::move(body)});
}

void RemoteLink::on_credit(std::uint64_t bytes) {
  const std::scoped_lock lock(mutex_);
  credited_ += bytes;
}

std::optional<Packet> RemoteLink::peek() {
  const std::scoped_lock lock(mutex_);
  if (arrivals_.empty()) return std::nullopt;
  const auto& [frame, body] = arrivals_.front();
  return Packet{frame, std::as_bytes(std::span(body)).last(frame.payload_bytes),
                std::string_view(body).substr(sizeof frame, frame.note_bytes)};
}

void RemoteLink::pop() {
  std::unique_lock lock(mutex_);
  const Frame frame = arrivals_.front().frame;
  arrivals_.pop_front();
  lock.unlock();
  owed_ += cost_of(frame);
  if (frame.kind == Frame::Kind::data || owed_ >= small_window / 2) {
    relay_.send(peer_, Topic::credit, wire::encode(std::exchange(owed_, 0)));
  }
}

}  // namespace instep::detail
