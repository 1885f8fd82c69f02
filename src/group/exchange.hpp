// Matches messages with receives, and moves them over the links.
#pragma once

#include <deque>
#include <list>
#include <map>
#include <memory>
#include <vector>

#include "group/context.hpp"
#include "group/task.hpp"

namespace instep::detail {

/// A message that has arrived and is not yet received.
struct Envelope {
  int source;
  DType dtype;
  std::size_t count;
};

/// A small message is one frame. A large one is offered, accepted by its receive, and then
/// streamed into place. So is a small one once its receiver holds too many, which bounds that
/// rank's memory and still lets it receive in any order. Nothing here sleeps or locks; Mailbox does
/// that.
class Exchange {
 public:
  struct Request {
    std::shared_ptr<Task> task;
    std::size_t moved = 0;
    std::exception_ptr error = nullptr;
    std::vector<std::byte> copy = {};  ///< Of a send's data, if a later receive overwrites that.

    [[nodiscard]] const std::byte* to_send() const {
      return copy.empty() ? task->call.input.whole().data : copy.data();
    }
  };

  explicit Exchange(const Context& context);

  void post(std::shared_ptr<Task> task);
  /// A small message with nothing ahead of it needs no task. If these fail, nothing has changed.
  bool try_send_at_once(const Call& send, const Site& runtime_site);
  bool try_receive_at_once(const Call& receive);
  /// Does what can be done now.
  void progress();
  /// Ends the requests with any of the ranks `gone`, after taking what those had sent.
  void give_up_on(const std::vector<Departure>& gone);
  void fail_all(const std::exception_ptr& error);

  /// The requests that have ended since the last call. The caller finishes their tasks.
  std::vector<Request> take_ended() { return std::exchange(ended_, {}); }
  [[nodiscard]] bool idle() const { return open_ == 0; }
  [[nodiscard]] std::optional<Envelope> find(const Ranks& sources, std::int64_t tag) const;
  /// Changes whenever a large message has moved on.
  [[nodiscard]] std::uint64_t pieces_moved() const { return pieces_moved_; }
  /// Whether both ends have posted the task's message, so that it awaits no call.
  [[nodiscard]] bool is_matched(const Task& task) const;

 private:
  struct Arrival {
    int source;
    Frame frame;
    std::int64_t offer;
    std::vector<std::byte> payload;
    std::string note;
  };

  struct Peer {
    Link* link = nullptr;
    std::list<Request> unsent;
    std::map<std::int64_t, Request> offered;
    std::map<std::int64_t, Request> sending;
    std::list<Request> unsettled;
    std::deque<std::int64_t> accepts;
    std::map<std::int64_t, Request> receiving;
    std::size_t unreceived = 0;  ///< The cost of the small messages that it has not credited yet.
    std::size_t owed = 0;        ///< The cost of those received from it since the last credit.
    std::int64_t offers_sent = 0;
    std::int64_t offers_seen = 0;
  };

  Peer& peer(int rank) { return peers_[static_cast<std::size_t>(rank)]; }
  void end(Request request, std::exception_ptr error = nullptr);
  template <class ErrorOf>
  void end_all(Peer& with, ErrorOf error_of);

  [[nodiscard]] bool is_eager(const Peer& to, const Call& send) const;
  /// Sends the whole message if `eager`, or else its offer.
  static bool try_announce(Peer& to, const Call& send, const std::byte* from,
                           const Site& runtime_site, bool eager);
  void save_sends_from(const Call& receive);
  void credit(Peer& from, std::size_t cost) const;
  bool try_first_frame(Peer& to, Request& request);
  void write(Peer& to);
  void stream(Peer& to);
  bool read(int source);
  void take(int source, const Packet& packet);
  void match(Request receive, int source, const Packet& packet, std::int64_t offer);
  [[nodiscard]] Failure mismatch(const Task& receive, int source, std::string_view note) const;

  GroupState& group_state_;
  std::vector<Peer> peers_;
  std::size_t most_unreceived_;
  std::vector<Request> receives_;
  std::list<Arrival> arrivals_;
  std::vector<Request> ended_;
  std::size_t open_ = 0;
  std::uint64_t pieces_moved_ = 0;
};

}  // namespace instep::detail
