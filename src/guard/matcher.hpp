// Matches this rank's calls with its peers' notices, whichever comes first.
//
// A rank tells each peer on its host of a call. In a large group across hosts, a Tally of the
// calls' balances stands for the other notices. They follow only if the tally is not zero or cannot
// finish, since only they can say who differs.
#pragma once

#include <mutex>
#include <unordered_map>

#include "guard/notice_link.hpp"
#include "guard/tally.hpp"

namespace instep::detail {

/// Early enough for the message of a timeout to name only those who are late.
inline Seconds stalls_after(const PendingCall& call) {
  return std::min(Seconds(0.5), Seconds(call.call.timeout) / 4);
}

/// Safe on any thread, and never waits.
class Matcher {
 public:
  using Ticket = Guard::Ticket;

  Matcher(GroupState& job, Engine& engine);

  /// Sends the call's notices, and then reads those from this host. A ring's bell has a full fence,
  /// so of two ranks there that disagree, at least one has a dispute on return.
  Ticket open(Ticket call);
  void refuse(const Ticket& call);
  /// Returns a new position among this rank's calls, and whether the call had no tracker yet.
  std::pair<std::uint64_t, bool> track(const Ticket& call, const std::shared_ptr<Tracker>& tracker,
                                       std::uint64_t stream);

  /// Sends and reads all that it can.
  void exchange();
  /// A tally that stalls does not show who is late, so this has the ranks that are in it say so.
  void announce_stalled(bool some_have_gone);
  /// The same for a call that may be agreed, but holds up its stream.
  void announce(PendingCall& call);
  /// Tells the peers all that they could still need from this rank.
  void leave(bool has_finished);

  // Relaxed: these four only say whether to take the lock. Each thread sees its own calls' effect.
  [[nodiscard]] bool has_unsent() const { return has_unsent_.load(std::memory_order_relaxed); }
  [[nodiscard]] bool has_unagreed() const { return unagreed_.load(std::memory_order_relaxed) > 0; }
  [[nodiscard]] bool has_dispute() const { return has_dispute_.load(std::memory_order_relaxed); }
  [[nodiscard]] bool is_tallying() const {
    return has_unagreed() &&
           Instant::clock::now() < tallying_until_.load(std::memory_order_relaxed);
  }

  /// That of the latest call.
  Timeout timeout();
  /// The mismatch, once all ranks have added their calls to it or have had the time to.
  std::optional<Failure> verdict();
  std::vector<Notice> heard(const PendingCall& call);
  Ranks unheard(const PendingCall& call);
  bool has_said_farewell(int job_rank);
  bool has_unsent_for(int job_rank);

  /// Of the calls that a device receives data in, and that are not yet agreed.
  Ticket first_holding_up(std::uint64_t stream);
  /// Of the same calls, or else of those in which it only sends.
  std::vector<std::pair<Ticket, std::shared_ptr<Tracker>>> first_of_each_series(bool receives);

 private:
  /// One call of a series, until all have made it alike.
  struct Row {
    Ticket own;
    std::vector<Notice> early;  ///< Those that came before `own`.
    Tally tally;
    std::uint64_t balance = 0;
    Instant first_made = Instant::max();
    bool is_balanced = false;
    bool tells_all = false;
  };

  struct Series {
    std::deque<Row> rows;
    std::uint64_t settled = 0;  ///< The number of calls before the first row.
    std::uint64_t made = 0;
    std::uint64_t heard = 0;    ///< Of messages.
    std::uint64_t vouched = 0;  ///< The most that a peer has settled.
    std::shared_ptr<GuardedGroup> tallying;
    std::map<std::uint64_t, std::map<int, Notice>> present;  ///< By number and rank.
    std::map<int, std::uint64_t> reached;                    ///< Each rank's latest presence.
    Ticket refused;
    bool unchecked = false;

    Row& row(std::uint64_t number);
  };

  struct Peer {
    std::optional<NoticeLink> link;
    bool said_farewell = false;
  };

  struct Dispute {
    Ticket call;
    std::uint64_t number;
    Instant since;
  };

  Peer& peer(int job_rank) { return peers_[static_cast<std::size_t>(job_rank)]; }
  void send(int job_rank, const Notice& notice);
  void receive(int job_rank);
  void take(int sender, const Notice& notice);
  void take_presence(Series& series, const Notice& notice);
  void pass_on(const Notice& presence);
  void announce_locked(PendingCall& call);
  void tell(PendingCall& call, bool on_this_host);
  void tell_all(Row& row);
  void tell_settled(int job_rank, std::uint64_t key, const Series& series);
  void advance(Row& row);
  void compare(const Ticket& call, const Notice& theirs, std::uint64_t number);
  void settle(std::uint64_t key, Series& series);
  void agree(PendingCall& call);
  void stop_checking(Series& series);
  void open_from_any(PendingCall& call);

  ProcessState& process_state_;
  const int me_;
  std::mutex mutex_;
  std::vector<Peer> peers_;
  std::unordered_map<std::uint64_t, Series> series_;
  std::uint64_t positions_ = 0;
  Timeout timeout_{};
  std::optional<Dispute> dispute_;
  std::atomic<Instant> tallying_until_{};
  std::atomic<bool> has_unsent_{false};
  std::atomic<bool> has_dispute_{false};
  std::atomic<std::int64_t> unagreed_{0};
};

}  // namespace instep::detail
