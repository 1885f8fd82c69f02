// The state of a group and of each of its ranks, on this host and on others.
#pragma once

#include <limits>
#include <mutex>
#include <optional>

#include "call/settings.hpp"
#include "monitor/local_ranks.hpp"
#include "monitor/members.hpp"
#include "monitor/remote.hpp"

namespace instep::detail {

class GroupState final : public Members {
 public:
  GroupState(ProcessState& process_state, std::string name, Position me, std::uint64_t id,
             LocalRanks local);

  /// Before anything else uses this.
  void set_remote(Remote& remote) { remote_ = &remote; }

  [[nodiscard]] const LocalRanks& local() const { return local_; }
  [[nodiscard]] RankSlot& own_slot() const { return local_.status.slot(local_.local_rank); }
  /// Negative for a rank on another host.
  [[nodiscard]] int local_rank_of(int rank) const {
    return local_ranks_[static_cast<std::size_t>(rank)];
  }
  [[nodiscard]] const Ranks& everyone() const { return everyone_; }

  [[nodiscard]] std::uint64_t id() const override { return id_; }
  [[nodiscard]] Identity identity(int rank) const override;
  std::vector<PeerState> states(const Ranks& ranks) override;
  void collect(Reports& reports) override;
  void correct(Reports& reports) const override;
  Failure record(const Failure& found) override;
  void leave(const std::string& how) override;

  /// After leave(): returns once the other hosts have all that this rank has sent.
  void flush() const;

  /// Takes a failure that another host has announced.
  void adopt(const Failure& failure);

  /// Whether collective number `call` cannot finish. Acquire, so that cause() then has its text.
  [[nodiscard]] bool has_failed(CallNumber call) const {
    return ~local_.status.group().inverse_failed_call[sequence_of(call)].load(
               std::memory_order_acquire) <= call;
  }
  /// Whether any later collective would fail.
  [[nodiscard]] bool has_ended() const {
    return has_failed(std::numeric_limits<CallNumber>::max() - 1);
  }
  /// A lost peer does not stop the messages between the living; every other failure does.
  [[nodiscard]] bool messages_have_failed() const;
  [[nodiscard]] Failure cause() const;

  [[nodiscard]] std::vector<Departure> departures(const Ranks& ranks) const;

  /// Only the call's queue calls these two.
  void note_asked(CallNumber call) const;
  void note_ended(CallNumber call) {
    ended_[sequence_of(call)].store(call, std::memory_order_relaxed);  // It guards no data.
  }
  /// The last call of a sequence that this rank has finished.
  [[nodiscard]] CallNumber ended(std::size_t sequence) const {
    return ended_.at(sequence).load(std::memory_order_relaxed);  // See note_ended().
  }
  /// These two count the time for which the ranks of a group on one host keep each other waiting.
  void note_waiting(CallNumber call) const;
  void note_arrival(CallNumber call) const;
  [[nodiscard]] Progress progress(int rank) const;
  /// For a main thread that waits: tells the peers whether its process has any other.
  void note_threads() const;
  /// For a call of the backend that this rank's main thread awaits: the call of instep's own in
  /// which a late rank's main thread awaits this rank instead. Another thread of either could still
  /// make the missing call, and then it is left to the search for deadlocks. That is not so for a
  /// call `in_backward`, since helper threads, such as a DataLoader's, are common and run none.
  [[nodiscard]] std::optional<CallNumber> crossed_by(CallNumber call,
                                                     FunctionRef<bool()> in_backward) const;
  /// The ranks that have not asked for collective number `call`, as far as is known.
  [[nodiscard]] Ranks late_for(CallNumber call) const;

  /// Asks every rank in that collective for its description too.
  void report_mismatch(MismatchedCall mismatched);
  void note_mismatch(CallNumber call, CallNumber crossed) const;
  [[nodiscard]] bool has_mismatch(CallNumber call) const;
  [[nodiscard]] std::vector<std::optional<CallDescription>> descriptions() const;

 private:
  [[nodiscard]] const LocalPeer& local_peer(int rank) const {
    return local_.peers[static_cast<std::size_t>(local_rank_of(rank))];
  }
  [[nodiscard]] std::optional<std::string> departure(int rank) const;
  void await_answers(const Ranks& ranks);

  std::uint64_t id_;
  LocalRanks local_;
  Ranks local_ranks_;
  Ranks everyone_;
  Remote* remote_ = nullptr;
  PerSequence<std::atomic<CallNumber>> ended_{};

  std::mutex mutex_;  // Orders this process's writers of its slot.
};

}  // namespace instep::detail
