// The notices to and from one peer, in order. Sending never waits, however far the peer lags.
#pragma once

#include <deque>

#include "call/link.hpp"
#include "guard/notice.hpp"

namespace instep::detail {

/// One thread at a time uses it.
class NoticeLink {
 public:
  NoticeLink(Link& link, bool is_local) : link_(&link), is_local_(is_local) {}

  [[nodiscard]] bool is_local() const { return is_local_; }
  [[nodiscard]] bool has_unsent() const { return !unsent_.empty(); }

  /// A peer on this host can read it on return, unless its ring is full. Otherwise it goes with
  /// the next flush(), since a packet to another host costs more than the call itself.
  void send(const Notice& notice);
  void flush();
  /// The notices come with their times by this host's clock.
  void receive(FunctionRef<void(const Notice&)> take);

 private:
  bool try_send(std::string_view bytes);

  Link* link_;
  bool is_local_;
  std::deque<std::string> unsent_;  // Packets.
  // The least time that a notice has seemed to take stands for the difference of the two clocks.
  std::optional<Instant::duration> skew_;
  Instant skew_measured_;
};

}  // namespace instep::detail
