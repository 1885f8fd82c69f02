// What ranks on different hosts tell each other, other than bulk data.
#pragma once

#include <deque>
#include <map>

#include "cluster/remote_link.hpp"

namespace instep::detail {

/// A host's part in a call, and when its first rank made that call, by this host's clock.
struct HostDigest {
  CallDigest digest;
  Instant began = {};
};

class Control final : public Remote, private Channel::Listener {
 public:
  Control(GroupState& group_state, std::map<int, Contact> contacts, const Settings& settings,
          std::size_t piece_bytes);
  Control(const Control&) = delete;
  Control& operator=(const Control&) = delete;
  ~Control();

  [[nodiscard]] RemoteState state(int rank) const override;
  [[nodiscard]] std::optional<std::string> departure(int rank) const override;
  void inquire() override;
  void announce(const Failure& failure) override;
  void announce(const MismatchedCall& mismatched) override;
  void say_goodbye(const std::string& how) override;

  void attach(const std::shared_ptr<Network>& network);
  RemoteLink& link(int rank) { return links_.at(rank); }

  /// Leaders' small exchanges within a collective. A digest's arrival rings this rank's bell.
  void send_digest(int rank, Sequence sequence, const HostDigest& digest);
  std::optional<HostDigest> take_digest(int rank, Sequence sequence);

  /// Asks the owner's channel thread to add to a counter. Returns the number of the request.
  std::uint64_t request_add(int owner, int counter, std::int64_t amount);
  std::optional<std::int64_t> take_sum(std::uint64_t request);

 private:
  struct Peer {
    RemoteState state;
    bool awaits_answer = false;
    std::chrono::steady_clock::time_point departed_at = {};
    PerSequence<std::deque<HostDigest>> digests = {};
  };

  bool on_message(int rank, Topic topic, std::string_view body) override;
  bool handle(int rank, Topic topic, std::string_view body);
  void on_loss(int rank, const std::string& how) override;

  GroupState& group_state_;
  mutable std::mutex mutex_;
  std::map<int, Peer> peers_;
  std::map<std::uint64_t, std::int64_t> sums_;
  std::uint64_t requests_ = 0;
  Channel channel_;
  std::map<int, RemoteLink> links_;
};

}  // namespace instep::detail
