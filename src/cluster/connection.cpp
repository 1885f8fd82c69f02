#include "cluster/connection.hpp"

#include <algorithm>
#include <system_error>

#include "call/tuning.hpp"
#include "diagnosis/words.hpp"
#include "os/tcp_socket.hpp"

namespace instep::detail {
namespace {

/// The kernel's own repeats grow ever rarer, and could miss the end of an outage.
constexpr std::chrono::seconds between_dials{1};
/// Of the host timeout, for noticing, telling the others, and raising.
constexpr Seconds time_to_raise{0.75};
constexpr std::size_t least_read = 16 * tuning::KiB;
constexpr int reads_in_a_turn = 64;  // Keeps one busy peer from starving the others.

std::chrono::seconds between_keep_alives(Seconds host_timeout) {
  return std::chrono::duration_cast<std::chrono::seconds>(host_timeout / 10);
}

Seconds silence_since(const os::Fd& socket, Instant since) {
  return std::min<Seconds>(os::silence_of(socket), Instant::clock::now() - since);
}

}  // namespace

Connection::Connection(Endpoint endpoint, Seconds host_timeout)
    : endpoint_(std::move(endpoint)), host_timeout_(host_timeout), socket_(dial()) {}

Connection::Connection(os::Fd accepted, Seconds host_timeout)
    : host_timeout_(host_timeout), socket_(std::move(accepted)), is_open_(true) {
  os::keep_in_touch(socket_, between_keep_alives(host_timeout_));
}

os::Fd Connection::dial() {
  try {
    os::Fd socket = os::connect_to(endpoint_.value().address, endpoint_.value().port);
    os::keep_in_touch(socket, between_keep_alives(host_timeout_));
    return socket;
  } catch (const std::system_error& error) {
    dial_error_ = error.what();
    return {};
  }
}

bool Connection::is_delivered() const {
  return is_open_ && unsent_.empty() && os::undelivered_bytes(socket_) == 0;
}

void Connection::send(Heading heading, std::string_view body, std::string_view tail) {
  heading.bytes = static_cast<std::uint32_t>(body.size() + tail.size());
  std::string frame = wire::encode(heading);
  frame.reserve(frame.size() + heading.bytes);
  unsent_bytes_ += unsent_.emplace_back(std::move(frame.append(body).append(tail))).size();
  if (unsent_.size() == 1 || !is_open_) advance();
}

void Connection::advance() {
  if (!is_open_ && socket_) {
    const os::Dialling state = os::state_of_dialling(socket_);
    is_open_ = state == os::Dialling::open;
    if (state == os::Dialling::refused) loss_ = unreachable_at(endpoint_.value().address);
    if (state == os::Dialling::refused || state == os::Dialling::failed) socket_ = {};
  }
  while (is_open_ && !unsent_.empty()) {
    // Reading finds a broken connection, after what it still holds.
    const std::size_t count =
        os::write_some(socket_, std::string_view(unsent_.front()).substr(written_));
    unsent_bytes_ -= count;
    written_ += count;
    if (written_ < unsent_.front().size()) return;
    unsent_.pop_front();
    written_ = 0;
  }
}

bool Connection::read(FunctionRef<std::size_t()> longest_body,
                      FunctionRef<bool(const Heading&, std::string_view)> take) {
  for (std::size_t wanted = least_read, turn = 0; turn < reads_in_a_turn; ++turn) {
    const std::size_t before = received_.size();
    if (!os::read_some(socket_, received_, wanted)) return false;
    const bool is_drained = received_.size() < before + wanted;
    std::string_view unread = received_;
    Heading heading;
    wanted = least_read;
    for (auto rest = unread; wire::take(rest, heading); unread = rest) {
      if (heading.bytes > longest_body()) return false;
      if (rest.size() < heading.bytes) {
        wanted = std::max(wanted, heading.bytes - rest.size());
        break;
      }
      if (!take(heading, rest.substr(0, heading.bytes))) return false;
      rest.remove_prefix(heading.bytes);
    }
    received_.erase(0, received_.size() - unread.size());
    if (is_drained) break;
  }
  return true;
}

void Connection::note_end() {
  if (!loss_) loss_ = "has died: its connection closed";
}

void Connection::check() {
  const Instant now = Instant::clock::now();
  if (!is_open_ && !loss_ && now - dialled_ > between_dials) {
    advance();
    if (!is_open_ && !loss_) socket_ = dial();
    dialled_ = now;
  }
  if (is_delivered()) delivered_ = now;
  is_lagging_ = now - delivered_ > tuning::least_lag &&
                (!is_open_ || os::silence_of(socket_) > tuning::least_lag);
  if (loss_ || is_host_heard()) return;
  const std::string silent = "has been silent for " +
                             duration_text((host_timeout_ - time_to_raise).count()) +
                             " (INSTEP_HOST_TIMEOUT)";
  loss_ = "is on a host that is down or cut off: it " + silent;
  if (!is_open_) *loss_ += ", or its address " + endpoint_.value().address + " cannot be reached";
  if (!is_open_ && !dial_error_.empty()) *loss_ += " (" + dial_error_ + ")";
}

/// A kernel answers keep-alive probes even for a stopped process. But it sends none while data is
/// waiting, and repeats that ever more rarely, so then an idle second connection asks instead.
bool Connection::is_host_heard() {
  const Seconds limit = host_timeout_ - time_to_raise;
  const Instant now = Instant::clock::now();
  if (!is_open_) return now - made_ < limit;
  const Seconds silence = silence_since(socket_, made_);
  if (!endpoint_ || silence < limit / 4 || os::undelivered_bytes(socket_) == 0) {
    probe_ = {};
    asks_since_ = Instant::max();
    return silence < limit;
  }
  asks_since_ = std::min(asks_since_, now);  // Late, if this process was stopped.
  const bool answers = probe_ && os::state_of_dialling(probe_) == os::Dialling::open;
  if (!answers && now - probed_ > between_dials / 4.0) {
    probe_ = dial();
    probed_ = now;
  }
  // A receiver that has no room is only slow. Data that is lost again and again is another matter.
  const bool is_stuck = os::is_retransmitting(socket_) && silence > 3 * limit;
  return silence < limit || now - asks_since_ < limit / 2 ||
         (answers && silence_since(probe_, probed_) < limit && !is_stuck);
}

}  // namespace instep::detail
