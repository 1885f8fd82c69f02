// The state of a group and of each of its ranks, near or far.
#pragma once

#include <mutex>
#include <optional>

#include "host/meeting.hpp"
#include "host/members.hpp"
#include "host/remote.hpp"

namespace instep::detail {

class Roster final : public Members {
 public:
  Roster(Participant& participant, std::string name, Position me, std::uint64_t id, Party party);

  /// Before anything else uses the roster.
  void set_remote(Remote& remote) { remote_ = &remote; }

  [[nodiscard]] const Party& party() const { return party_; }
  [[nodiscard]] Seat& own_seat() const { return party_.arena.seat(party_.seat); }
  /// Negative for a rank on another host.
  [[nodiscard]] int seat_of(int rank) const { return seats_[static_cast<std::size_t>(rank)]; }
  [[nodiscard]] const Ranks& everyone() const { return everyone_; }

  [[nodiscard]] std::uint64_t id() const override { return id_; }
  [[nodiscard]] Identity identity(int rank) const override;
  std::vector<PeerState> states(const Ranks& ranks) override;
  void collect(Survey& survey) override;
  Failure record(const Failure& failure) override;
  void leave(const std::string& how) override;

  /// Takes a failure that another host has announced.
  void adopt(const Failure& failure);

  /// Whether collective number `call` cannot finish. Acquire, so that cause() then has its text.
  [[nodiscard]] bool has_failed(std::uint64_t call) const {
    return ~party_.arena.header().inverse_failed_call.load(std::memory_order_acquire) <= call;
  }
  /// A lost peer does not stop the messages between the living; every other failure does.
  [[nodiscard]] bool messages_have_failed() const;
  [[nodiscard]] Failure cause() const;

  [[nodiscard]] std::vector<Departure> departures(const Ranks& ranks) const;
  /// The ranks that have not asked for collective number `call`, as far as is known.
  [[nodiscard]] Ranks late_for(std::uint64_t call) const;

  /// Calls every rank in that collective to give its account too.
  void testify(Testimony testimony);
  void note_dispute(std::uint64_t call) const;
  [[nodiscard]] bool is_disputed(std::uint64_t call) const;
  [[nodiscard]] std::vector<std::optional<Account>> accounts(std::uint64_t call) const;

 private:
  [[nodiscard]] const Neighbour& neighbour(int rank) const {
    return party_.neighbours[static_cast<std::size_t>(seat_of(rank))];
  }
  [[nodiscard]] std::optional<std::string> departure(int rank) const;
  void await_answers(const Ranks& ranks);

  std::uint64_t id_;
  Party party_;
  Ranks seats_;
  Ranks everyone_;
  Remote* remote_ = nullptr;

  std::mutex mutex_;  // Orders this process's writers of its seat.
  std::optional<std::pair<Failure::Kind, std::uint64_t>> announced_;
};

}  // namespace instep::detail
