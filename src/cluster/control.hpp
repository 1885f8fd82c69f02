// What the ranks of a group that spans hosts tell each other, other than collectives' bulk data.
#pragma once

#include <deque>
#include <map>

#include "cluster/remote_link.hpp"

namespace instep::detail {

/// Whatever arrives rings this rank's bell.
class Control final : private Channel::Listener {
 public:
  Control(GroupState& group_state, std::shared_ptr<Inbox> inbox, std::vector<Contact> contacts,
          Seconds host_timeout, std::size_t piece_bytes);
  Control(const Control&) = delete;
  Control& operator=(const Control&) = delete;
  ~Control();

  Relay& relay() { return relay_; }
  RemoteLink& link(int rank) { return links_.at(rank); }

  /// Leaders' small exchanges within a collective.
  void send_hop(int rank, Sequence sequence, std::string_view bytes);
  std::optional<std::string> take_hop(int rank, Sequence sequence);

  /// Asks the owner's channel thread to add to a counter. Returns the number of the request.
  std::uint64_t request_add(int owner, int counter, std::int64_t amount);
  std::optional<std::int64_t> take_sum(std::uint64_t request);

 private:
  void on_frame(const Heading& heading, std::string body) override;
  void on_loss(std::uint64_t process_id, const std::string& how) override {
    relay_.on_loss(process_id, how);
  }
  void on_alarm(Instant read_at) override { relay_.on_alarm(read_at); }
  /// Throws for a body that makes no sense.
  void handle(int rank, Topic topic, std::string body);

  GroupState& group_state_;
  std::shared_ptr<Inbox> inbox_;
  Relay relay_;
  std::map<int, RemoteLink> links_;
  std::mutex mutex_;
  std::map<std::pair<int, Sequence>, std::deque<std::string>> hops_;
  std::map<std::uint64_t, std::int64_t> sums_;
  std::uint64_t requests_ = 0;
};

}  // namespace instep::detail
