// One rank's use of its process's channel, from joining a group until it has left.
#pragma once

#include "cluster/channel.hpp"
#include "diagnosis/report.hpp"

namespace instep::detail {

/// How a rank of a group is reached.
struct Contact {
  Endpoint endpoint;
  std::uint64_t inbox = 0;
  Identity identity;
};

/// Frames wait in it until there is a listener. Afterwards their senders are told that it is gone.
class Inbox {
 public:
  Inbox(std::shared_ptr<Channel> channel, std::uint64_t id, int group_size)
      : channel_(std::move(channel)), id_(id) {
    channel_->open(id_, static_cast<std::size_t>(group_size));
  }
  Inbox(const Inbox&) = delete;
  Inbox& operator=(const Inbox&) = delete;
  ~Inbox() { close(); }

  [[nodiscard]] Channel& channel() const { return *channel_; }
  [[nodiscard]] std::uint64_t id() const { return id_; }
  void close() { channel_->close(id_); }

 private:
  std::shared_ptr<Channel> channel_;
  std::uint64_t id_;
};

}  // namespace instep::detail
