// The state of a group and of each of its ranks, near or far.
#pragma once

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

  /// Before anything else uses the group_state.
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
  Failure record(const Failure& failure) override;
  void leave(const std::string& how) override;

  /// Takes a failure that another host has announced.
  void adopt(const Failure& failure);

  /// Whether collective number `call` cannot finish. Acquire, so that cause() then has its text.
  [[nodiscard]] bool has_failed(std::uint64_t call) const {
    return ~local_.status.group().inverse_failed_call.load(std::memory_order_acquire) <= call;
  }
  /// A lost peer does not stop the messages between the living; every other failure does.
  [[nodiscard]] bool messages_have_failed() const;
  [[nodiscard]] Failure cause() const;

  [[nodiscard]] std::vector<Departure> departures(const Ranks& ranks) const;
  /// The ranks that have not asked for collective number `call`, as far as is known.
  [[nodiscard]] Ranks late_for(std::uint64_t call) const;

  /// Calls every rank in that collective to give its description too.
  void report_mismatch(MismatchedCall mismatched);
  void note_mismatch(std::uint64_t call) const;
  [[nodiscard]] bool has_mismatch(std::uint64_t call) const;
  [[nodiscard]] std::vector<std::optional<CallDescription>> descriptions(std::uint64_t call) const;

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

  std::mutex mutex_;  // Orders this process's writers of its slot.
  std::optional<std::pair<Failure::Kind, std::uint64_t>> announced_;
};

}  // namespace instep::detail
