// A bounded stream of labelled items from all other ranks to one, sent in the background.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "instep/group.hpp"
#include "os/huge_pages.hpp"

namespace instep::detail {

/// Labels and data have a tag each, so the root can read labels ahead of the data that it takes.
/// Every wait on either end throws PeerLostError if any rank is lost.
struct StreamChannel {
  Group group;
  int root;
  std::int64_t label_tag;
  std::int64_t data_tag;
  std::int64_t reply_tag;
  CallOptions options;
};

/// Whether a rank with so much under way waits before it makes more.
bool stream_is_full(std::size_t items, std::size_t bytes);

/// Making one is local.
class StreamSender {
 public:
  explicit StreamSender(StreamChannel channel) : channel_(std::move(channel)) {}

  /// Sends a copy, and never waits. If there is no memory for it, nothing is sent.
  void send(std::string_view label, std::span<const std::byte> data);
  /// Waits while too much is under way. False once the root wants no more.
  bool wait_for_room();
  /// Ends this rank's items, and waits until the root closes the stream.
  void finish(bool failed);

 private:
  bool read_reply(bool blocking);

  StreamChannel channel_;
  std::deque<std::size_t> under_way_;  ///< The bytes of each item that the root has yet to take.
  std::size_t bytes_ = 0;
  bool stopped_ = false;
  bool closed_ = false;
};

/// The root's end. Making one is local, and takes all the memory that close() needs.
class StreamReceiver {
 public:
  struct Arrival {
    int rank;
    std::optional<std::string> label;  ///< Without one, that rank has finished.
    bool failed;
  };

  explicit StreamReceiver(StreamChannel channel);

  /// The next label or end from any rank.
  std::optional<Arrival> poll(bool blocking);
  /// Receives the oldest of the items that poll() has announced from `rank`, or drops it.
  void take(int rank, std::optional<std::span<std::byte>> into);
  /// Stops the senders and drops what they have sent. No message is left behind.
  void close();

 private:
  struct Source {
    std::deque<std::size_t> announced;  ///< Each item's bytes.
    std::int64_t unreported_items = 0;
    std::size_t unreported_bytes = 0;
    bool finished = false;
  };

  Source& source(int rank) { return sources_.at(static_cast<std::size_t>(rank)); }
  void reply(int rank, std::int64_t word);

  StreamChannel channel_;
  std::vector<Source> sources_;
  os::Scratch<std::byte> sink_;
};

}  // namespace instep::detail
