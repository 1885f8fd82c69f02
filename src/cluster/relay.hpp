// Spreads failures, departures and reports to all ranks of a group that spans hosts.
#pragma once

#include "cluster/inbox.hpp"
#include "cluster/news.hpp"
#include "monitor/group_state.hpp"

namespace instep::detail {

/// A rank's neighbours are those 1, 2, 4 and so on before and after it. It watches them, and passes
/// on to all of them whatever is new to it. So news takes at most log2(n) hops, and no few ranks
/// that are lost or stopped can hold it up. As ranks go, the nearest that are left on either side
/// become neighbours too, which keeps the living connected and finds every rank that has gone.
class Relay final : public Remote {
 public:
  Relay(GroupState& group_state, Inbox& inbox, std::vector<Contact> contacts, Seconds host_timeout);

  /// Opens the connections by which they are watched.
  void greet_neighbours();
  /// For the group's other frames too, since the goodbye must follow them.
  void send(int rank, Topic topic, std::string_view body, std::string_view tail = {});

  [[nodiscard]] Identity identity(int rank) const override { return contact(rank).identity; }
  [[nodiscard]] RemoteState state(int rank) const override;
  [[nodiscard]] Progress progress(int rank) const override;
  [[nodiscard]] std::optional<MismatchedCall> mismatched(int rank) const override;
  [[nodiscard]] std::optional<std::string> departure(int rank) const override;
  void inquire(bool urgent) override;
  void announce(const Failure& failure) override;
  void announce(const MismatchedCall& mismatched) override;
  void say_goodbye(const std::string& how) override;
  void flush() override;

  /// A leader's. With it, two hosts that disagree learn so even while a third is late.
  void note_call(const HostCall& call);
  /// The ranks that have gone without finishing `call`. A rank that finishes first is free to go.
  [[nodiscard]] Ranks missing_from(CallNumber call) const;

  // On the channel's thread.
  void on_frame_from(int rank);
  void on_news(int rank, const News& news);
  void on_closed(int rank);
  void on_loss(std::uint64_t process_id, const std::string& how);
  void on_alarm(Instant read_at);

 private:
  struct Peer {
    std::optional<RankStatus> answer;
    std::optional<MismatchedCall> mismatched;
    std::optional<DepartureNews> departure;
    Instant gone_from = Instant::max();  ///< When all that it has sent here counts as read.
    bool is_drained = false;             ///< Nothing more can come, so that wait is over.
    bool is_gone = false;
    bool owes_goodbye = false;
    bool is_addressee = false;
  };

  [[nodiscard]] const Contact& contact(int rank) const {
    return contacts_.at(static_cast<std::size_t>(rank));
  }
  [[nodiscard]] const Peer& peer(int rank) const {
    return peers_.at(static_cast<std::size_t>(rank));
  }
  Peer& peer(int rank) { return peers_.at(static_cast<std::size_t>(rank)); }

  // These need the lock.
  void post(int rank, Topic topic, std::string_view body, std::string_view tail = {});
  void take(const Failure& failure);
  void take(const DepartureNews& departure, Instant::duration delay);
  void take(const RankStatus& answer);
  void answer(std::uint64_t inquiry);
  /// A wait for last frames ends by `read_at`, not by the clock: a starved thread has read nothing.
  void settle_departures(Instant read_at = {});
  void close_the_ring();
  [[nodiscard]] News all_facts() const;
  [[nodiscard]] bool is_in_a_tree(int origin, int rank) const;
  void spread();
  void spread_soon();

  GroupState& group_state_;
  Inbox& inbox_;
  const std::vector<Contact> contacts_;
  const int me_;
  const Instant::duration host_timeout_;

  mutable std::mutex mutex_;
  std::vector<Peer> peers_;
  std::set<int> neighbours_;
  std::set<int> departed_;  // Those whose going is known, settled or not.
  std::vector<Failure> failures_;
  News unspread_;
  Instant spread_at_;
  bool has_spread_mismatch_ = false;
  std::uint64_t inquiry_ = 0;
  std::uint64_t urgent_inquiry_ = 0;
  Instant inquired_at_ = Instant::clock::now();
  PerSequence<HostCall> calls_;
  std::optional<std::string> goodbye_;  // As a frame's body.
};

}  // namespace instep::detail
