// Matches this rank's calls with its peers' notices, whichever comes first.
#pragma once

#include <mutex>
#include <unordered_map>

#include "guard/notice_link.hpp"

namespace instep::detail {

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
  void say_farewell();

  // Relaxed: these three only say whether to take the lock. Each thread sees its own calls' effect.
  [[nodiscard]] bool has_unsent() const { return has_unsent_.load(std::memory_order_relaxed); }
  [[nodiscard]] bool has_unagreed() const { return unagreed_.load(std::memory_order_relaxed) > 0; }
  [[nodiscard]] bool has_dispute() const { return has_dispute_.load(std::memory_order_relaxed); }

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
  };

  struct Series {
    std::deque<Row> rows;
    std::uint64_t settled = 0;  ///< The number of calls before the first row.
    std::uint64_t made = 0;
    std::vector<std::uint64_t> heard;  ///< The number of calls of each rank.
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
  void take(const Notice& notice);
  void compare(const Ticket& call, const Notice& theirs, std::uint64_t number);
  void settle(std::uint64_t key, Series& series);
  void agree(PendingCall& call);
  void stop_checking(Series& series);
  void open_from_any(PendingCall& call);

  ProcessState& process_state_;
  std::mutex mutex_;
  std::vector<Peer> peers_;
  std::unordered_map<std::uint64_t, Series> series_;
  std::uint64_t positions_ = 0;
  std::optional<Dispute> dispute_;
  std::atomic<bool> has_unsent_{false};
  std::atomic<bool> has_dispute_{false};
  std::atomic<std::int64_t> unagreed_{0};
};

}  // namespace instep::detail
