#include "coordination/stream.hpp"

#include <algorithm>
#include <cstring>
#include <memory>
#include <tuple>

#include "call/tuning.hpp"
#include "group/core.hpp"

namespace instep::detail {
namespace {

// What one rank may have under way. The root reports each quarter that it has taken.
constexpr std::size_t most_items = 512;
constexpr std::size_t most_bytes = 32 * tuning::MiB;
/// An item's data is cut into messages, so that dropping it needs no room of its size.
constexpr std::size_t message_bytes = 4 * tuning::MiB;

// A word goes before each label: the bytes of the item's data, or one of these.
constexpr std::int64_t sender_done = -1;
constexpr std::int64_t sender_failed = -2;
// A reply is the count of items taken, or one of these.
constexpr std::int64_t stop = -1;
constexpr std::int64_t closed = -2;

using Memory = std::shared_ptr<os::Scratch<std::byte>>;

/// A copy of `first` and then `second`.
Memory copy_of(std::span<const std::byte> first, std::span<const std::byte> second = {}) {
  auto memory = std::make_shared<os::Scratch<std::byte>>(first.size() + second.size());
  std::ranges::copy(second, std::ranges::copy(first, memory->span().begin()).out);
  return memory;
}

Memory labelled(std::int64_t word, std::string_view label = {}) {
  return copy_of(std::as_bytes(std::span(&word, 1)), std::as_bytes(std::span(label)));
}

/// Nobody waits for the message: if it fails, so does the next look at the channel.
void post(const StreamChannel& channel, const Memory& memory, std::span<const std::byte> part,
          int to, std::int64_t tag) {
  std::ignore = Access::start(channel.group, send_call(part, to, tag, channel.options),
                              [memory](const auto&) {});
}

void post_word(const StreamChannel& channel, std::int64_t word, int to, std::int64_t tag) {
  const Memory memory = labelled(word);
  post(channel, memory, memory->span(), to, tag);
}

Ranks others_of(const Group& group) {
  Ranks others = Access::core(group).group_state().everyone();
  std::erase(others, group.rank());
  return others;
}

/// Listens to all ranks, also to those that never send, so that a lost one is noticed.
std::optional<Envelope> look(const StreamChannel& channel, std::int64_t tag, bool blocking) {
  if (channel.group.size() == 1) return std::nullopt;
  return Access::core(channel.group)
      .probe(others_of(channel.group), tag, blocking, channel.options);
}

}  // namespace

bool stream_is_full(std::size_t items, std::size_t bytes) {
  return items >= most_items || (items > 1 && bytes >= most_bytes);
}

void StreamSender::send(std::string_view label, std::span<const std::byte> data) {
  const Memory heading = labelled(std::ssize(data), label);
  // Apart from the label, it fits the holes that the caller's freed items leave in the heap.
  const Memory memory = copy_of(data);
  under_way_.push_back(data.size());
  bytes_ += data.size();
  post(channel_, heading, heading->span(), channel_.root, channel_.label_tag);
  for (auto rest = memory->span(); !rest.empty();) {
    const auto part = rest.first(std::min(rest.size(), message_bytes));
    post(channel_, memory, part, channel_.root, channel_.data_tag);
    rest = rest.subspan(part.size());
  }
}

bool StreamSender::wait_for_room() {
  while (!stopped_ && read_reply(stream_is_full(under_way_.size(), bytes_))) {
  }
  return !stopped_;
}

void StreamSender::finish(bool failed) {
  post_word(channel_, failed ? sender_failed : sender_done, channel_.root, channel_.label_tag);
  while (!closed_) read_reply(true);
}

bool StreamSender::read_reply(bool blocking) {
  if (!look(channel_, channel_.reply_tag, blocking)) return false;
  std::int64_t word = 0;
  channel_.group.receive(std::as_writable_bytes(std::span(&word, 1)), channel_.root,
                         channel_.reply_tag, channel_.options);
  stopped_ = stopped_ || word == stop;
  closed_ = closed_ || word == closed;
  for (; word > 0; --word) {
    bytes_ -= under_way_.front();
    under_way_.pop_front();
  }
  return true;
}

StreamReceiver::StreamReceiver(StreamChannel channel)
    : channel_(std::move(channel)),
      sources_(static_cast<std::size_t>(channel_.group.size())),
      sink_(message_bytes) {}

std::optional<StreamReceiver::Arrival> StreamReceiver::poll(bool blocking) {
  const auto found = look(channel_, channel_.label_tag, blocking);
  if (!found) return std::nullopt;
  std::string message(found->count, '\0');
  channel_.group.receive(std::as_writable_bytes(std::span(message)), found->source,
                         channel_.label_tag, channel_.options);
  std::int64_t word = 0;
  std::memcpy(&word, message.data(), sizeof word);
  Source& from = source(found->source);
  if (word < 0) {
    from.finished = true;
    return Arrival{found->source, std::nullopt, word == sender_failed};
  }
  from.announced.push_back(static_cast<std::size_t>(word));
  return Arrival{found->source, message.substr(sizeof word), false};
}

void StreamReceiver::take(int rank, std::optional<std::span<std::byte>> into) {
  Source& from = source(rank);
  if (from.announced.empty() || (into && into->size() != from.announced.front())) {
    throw std::logic_error("no item of this size has been announced");
  }
  const std::size_t bytes = from.announced.front();
  for (std::size_t first = 0; first < bytes; first += message_bytes) {
    const auto room = into ? into->subspan(first) : sink_.span();
    channel_.group.receive(room.first(std::min(bytes - first, message_bytes)), rank,
                           channel_.data_tag, channel_.options);
  }
  from.announced.pop_front();
  from.unreported_bytes += bytes;
  if (std::cmp_greater_equal(++from.unreported_items, most_items / 4) ||
      from.unreported_bytes >= most_bytes / 4) {
    reply(rank, std::exchange(from.unreported_items, 0));
    from.unreported_bytes = 0;
  }
}

void StreamReceiver::close() {
  const Ranks senders = others_of(channel_.group);
  for (const int rank : senders) {
    if (!source(rank).finished) reply(rank, stop);
  }
  for (const int rank : senders) {
    while (!source(rank).finished) poll(true);
    while (!source(rank).announced.empty()) take(rank, std::nullopt);
  }
  for (const int rank : senders) reply(rank, closed);
}

void StreamReceiver::reply(int rank, std::int64_t word) {
  post_word(channel_, word, rank, channel_.reply_tag);
}

}  // namespace instep::detail
