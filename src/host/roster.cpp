#include "host/roster.hpp"

#include <algorithm>
#include <numeric>
#include <thread>

#include "call/wire.hpp"
#include "host/board.hpp"

namespace instep::detail {
namespace {

constexpr std::chrono::milliseconds patience_for_answers{300};

/// Keeps both ends: a traceback says the most in its last lines.
std::string shortened(const std::string& text, std::size_t most) {
  const std::string gap = "\n[...]\n";
  if (text.size() <= most) return text;
  const std::size_t half = (most - gap.size()) / 2;
  return text.substr(0, half) + gap + text.substr(text.size() - half);
}

}  // namespace

Roster::Roster(Participant& participant, std::string name, Position me, std::uint64_t id,
               Party party)
    : Members(participant, std::move(name), me),
      id_(id),
      party_(std::move(party)),
      seats_(static_cast<std::size_t>(me.size), -1),
      everyone_(static_cast<std::size_t>(me.size)) {
  for (int seat = 0; const int rank : party_.ranks) seats_[static_cast<std::size_t>(rank)] = seat++;
  std::iota(everyone_.begin(), everyone_.end(), 0);
}

Identity Roster::identity(int rank) const {
  return seat_of(rank) < 0 ? remote_->state(rank).identity
                           : party_.arena.seat(seat_of(rank)).identity;
}

void Roster::await_answers(const Ranks& ranks) {
  if (remote_ == nullptr) return;
  remote_->inquire();
  const auto deadline = std::chrono::steady_clock::now() + patience_for_answers;
  for (const int rank : ranks) {
    while (seat_of(rank) < 0 && !remote_->state(rank).answered && !remote_->departure(rank) &&
           std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
}

std::vector<PeerState> Roster::states(const Ranks& ranks) {
  await_answers(ranks);
  std::vector<PeerState> states;
  for (const int rank : ranks) {
    PeerState state{.rank = rank, .job_rank = identity(rank).job_rank};
    if (seat_of(rank) < 0) {
      RemoteState far = remote_->state(rank);
      state.report = std::move(far.report);
      state.silent = !far.answered;
    } else {
      state.report = read_board(neighbour(rank).board);
      state.stopped = neighbour(rank).process.stopped();
    }
    states.push_back(std::move(state));
  }
  return states;
}

void Roster::collect(Survey& survey) {
  if (remote_ != nullptr) remote_->inquire();
  for (const int rank : everyone_) {
    const std::uint64_t process = identity(rank).process;
    if (survey.contains(process)) continue;
    if (seat_of(rank) < 0 && remote_->departure(rank)) continue;
    auto report =
        seat_of(rank) < 0 ? remote_->state(rank).report : read_board(neighbour(rank).board);
    if (report) survey.emplace(process, std::move(*report));
  }
}

void Roster::adopt(const Failure& failure) {
  Header& header = party_.arena.header();
  const std::scoped_lock lock(mutex_);
  // Each of these stores releases the cause to those who acquire the word, and each load acquires
  // another rank's, so that whoever sees any sign of a failure can read why.
  if (int none = 0; header.first_to_fail.load(std::memory_order_acquire) == none) {
    Failure kept = failure;
    kept.message = shortened(kept.message, decltype(Seat::failure)::capacity / 2);
    kept.ranks.resize(std::min<std::size_t>(kept.ranks.size(), 1024));
    kept.groups.resize(std::min<std::size_t>(kept.groups.size(), 1024));
    own_seat().failure.write(wire::encode(kept));
    header.first_to_fail.compare_exchange_strong(none, party_.seat + 1, std::memory_order_acq_rel);
  }
  if (failure.kind != Failure::Kind::peer_lost) {
    header.messages_failed.store(true, std::memory_order_release);
  }
  std::uint64_t seen = header.inverse_failed_call.load(std::memory_order_acquire);
  while (seen < ~failure.call && !header.inverse_failed_call.compare_exchange_weak(
                                     seen, ~failure.call, std::memory_order_acq_rel)) {
  }
  party_.arena.ring_all();
}

Failure Roster::record(const Failure& failure) {
  adopt(failure);
  Failure first = cause();
  // After a loss the living may still exchange messages, and go wrong in their own way.
  if (first.kind == Failure::Kind::peer_lost && failure.kind != first.kind) first = failure;
  first.call = failure.call;
  // Every rank repeats the news, so that it arrives before that rank's own departure does.
  const std::scoped_lock lock(mutex_);
  const bool is_news =
      !announced_ || announced_->first != first.kind || first.call < announced_->second;
  if (remote_ != nullptr && is_news) {
    remote_->announce(first);
    announced_ = {first.kind, first.call};
  }
  return first;
}

bool Roster::messages_have_failed() const {
  // Acquire, for the cause; see adopt().
  return party_.arena.header().messages_failed.load(std::memory_order_acquire);
}

Failure Roster::cause() const {
  // Acquire, for that seat's box; see adopt().
  const int first = party_.arena.header().first_to_fail.load(std::memory_order_acquire);
  const std::string bytes = first == 0 ? "" : party_.arena.seat(first - 1).failure.read();
  return wire::decode<Failure>(bytes).value_or(Failure{.message = "the group has been closed"});
}

void Roster::leave(const std::string& how) {
  const std::scoped_lock lock(mutex_);
  Seat& seat = own_seat();
  if (seat.left.load(std::memory_order_relaxed)) return;  // Relaxed: only this rank writes it.
  const std::string farewell = shortened(how, decltype(Seat::farewell)::capacity);
  seat.farewell.write(farewell);
  seat.left.store(true, std::memory_order_release);  // Publishes all that this rank has posted.
  party_.arena.ring_all();
  if (remote_ != nullptr) remote_->say_goodbye(farewell);
}

std::optional<std::string> Roster::departure(int rank) const {
  if (seat_of(rank) < 0) return remote_->departure(rank);
  const Seat& seat = party_.arena.seat(seat_of(rank));
  const os::ProcessHandle& process = neighbour(rank).process;
  const bool ended = rank != me().rank && process.ended();
  // Acquire pairs with leave(). It is read second, since a rank leaves before it ends.
  if (seat.left.load(std::memory_order_acquire)) return seat.farewell.read();
  if (!ended) return std::nullopt;
  return "(process " + std::to_string(process.pid()) + ") " + process.how_it_ended();
}

std::vector<Departure> Roster::departures(const Ranks& ranks) const {
  std::vector<Departure> gone;
  for (const int rank : ranks) {
    if (auto how = departure(rank)) gone.push_back({rank, identity(rank).job_rank, *how});
  }
  return gone;
}

Ranks Roster::late_for(std::uint64_t call) const {
  Ranks late = everyone_;
  std::erase_if(late, [&](int rank) {
    if (seat_of(rank) < 0) return remote_->state(rank).asked >= call;
    // Relaxed: it only names ranks, and guards no data.
    return party_.arena.seat(seat_of(rank)).asked.load(std::memory_order_relaxed) >= call;
  });
  return late;
}

void Roster::testify(Testimony testimony) {
  if (wire::encode(testimony).size() > decltype(Seat::account)::capacity) {
    testimony.account.sends.clear();
    testimony.account.expects.clear();
    testimony.account.label = shortened(testimony.account.label, tuning::KiB);
  }
  own_seat().account.write(wire::encode(testimony));
  if (remote_ != nullptr) remote_->announce(testimony);
  note_dispute(testimony.call);
}

// Relaxed: the number is only a summons, and the accounts have their own locks.
void Roster::note_dispute(std::uint64_t call) const {
  party_.arena.header().disputed_call.store(call, std::memory_order_relaxed);
  party_.arena.ring_all();
}

bool Roster::is_disputed(std::uint64_t call) const {
  return party_.arena.header().disputed_call.load(std::memory_order_relaxed) == call;
}

std::vector<std::optional<Account>> Roster::accounts(std::uint64_t call) const {
  std::vector<std::optional<Account>> accounts;
  for (const int rank : everyone_) {
    const auto testimony =
        seat_of(rank) < 0
            ? remote_->state(rank).testimony
            : wire::decode<Testimony>(party_.arena.seat(seat_of(rank)).account.read());
    const bool current = testimony && testimony->call == call;
    accounts.push_back(current ? std::optional(testimony->account) : std::nullopt);
  }
  return accounts;
}

}  // namespace instep::detail
