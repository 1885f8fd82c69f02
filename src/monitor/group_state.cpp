#include "monitor/group_state.hpp"

#include <algorithm>
#include <numeric>

#include "call/wire.hpp"
#include "diagnosis/patience.hpp"
#include "monitor/process_state.hpp"

namespace instep::detail {
namespace {

/// Keeps both ends: a traceback says the most in its last lines.
std::string shortened(const std::string& text, std::size_t most) {
  const std::string gap = "\n[...]\n";
  if (text.size() <= most) return text;
  const std::size_t half = (most - gap.size()) / 2;
  return text.substr(0, half) + gap + text.substr(text.size() - half);
}

}  // namespace

GroupState::GroupState(ProcessState& process_state, std::string name, Position me, std::uint64_t id,
                       LocalRanks local)
    : Members(process_state, std::move(name), me),
      id_(id),
      local_(std::move(local)),
      local_ranks_(static_cast<std::size_t>(me.size), -1),
      everyone_(static_cast<std::size_t>(me.size)) {
  for (int local_rank = 0; const int rank : local_.ranks) {
    local_ranks_[static_cast<std::size_t>(rank)] = local_rank++;
  }
  std::iota(everyone_.begin(), everyone_.end(), 0);
}

Identity GroupState::identity(int rank) const {
  return local_rank_of(rank) < 0 ? remote_->identity(rank)
                                 : local_.status.slot(local_rank_of(rank)).identity;
}

void GroupState::await_answers(const Ranks& ranks) {
  if (remote_ == nullptr) return;
  remote_->inquire(true);
  const auto has_answered = [&](int rank) {
    return local_rank_of(rank) >= 0 || remote_->state(rank).answered || remote_->departure(rank);
  };
  patience::await(patience::for_word, [&] { return std::ranges::all_of(ranks, has_answered); });
}

std::vector<PeerState> GroupState::states(const Ranks& ranks) {
  await_answers(ranks);
  std::vector<PeerState> states;
  for (const int rank : ranks) {
    PeerState state{.rank = rank, .job_rank = identity(rank).job_rank};
    if (local_rank_of(rank) < 0) {
      RemoteState remote = remote_->state(rank);
      state.report = std::move(remote.report);
      state.silent = !remote.answered && !remote_->departure(rank);
    } else {
      state.report = read_board(local_peer(rank).board);
      state.stopped = local_peer(rank).process.stopped();
    }
    states.push_back(std::move(state));
  }
  return states;
}

void GroupState::collect(Reports& reports) {
  for (const int rank : everyone_) {
    const std::uint64_t process = identity(rank).process;
    if (reports.contains(process)) continue;
    if (local_rank_of(rank) < 0 && remote_->departure(rank)) continue;
    if (local_rank_of(rank) < 0) remote_->inquire(false);
    auto report =
        local_rank_of(rank) < 0 ? remote_->state(rank).report : read_board(local_peer(rank).board);
    if (report) reports.emplace(process, std::move(*report));
  }
}

void GroupState::correct(Reports& reports) const {
  std::map<std::uint64_t, Progress> known;
  for (auto& [process, report] : reports) {
    for (WaitReport& wait : report.waits) {
      if (remote_ == nullptr || wait.group != id_ || wait.any || wait.stage == 0) continue;
      for (const int rank : known.empty() ? everyone_ : Ranks()) {
        known.emplace(identity(rank).process, progress(rank));
      }
      std::erase_if(wait.awaited, [&](const Identity& peer) {
        return known[peer.process].has_reached(wait.stage);
      });
    }
  }
}

void GroupState::adopt(const Failure& failure) {
  GroupSlot& group = local_.status.group();
  const std::scoped_lock lock(mutex_);
  // Each of these stores releases the cause to those who acquire the word, and each load acquires
  // another rank's, so that whoever sees any sign of a failure can read why.
  if (int none = 0; group.first_to_fail.load(std::memory_order_acquire) == none) {
    Failure kept = failure;
    kept.message = shortened(kept.message, decltype(RankSlot::failure)::capacity / 2);
    kept.ranks.resize(std::min<std::size_t>(kept.ranks.size(), 1024));
    kept.groups.resize(std::min<std::size_t>(kept.groups.size(), 1024));
    own_slot().failure.write(wire::encode(kept));
    group.first_to_fail.compare_exchange_strong(none, local_.local_rank + 1,
                                                std::memory_order_acq_rel);
  }
  if (failure.kind != Failure::Kind::peer_lost) {
    group.messages_failed.store(true, std::memory_order_release);
  }
  const auto fail_from = [&](std::size_t sequence, CallNumber call) {
    std::atomic<CallNumber>& inverse = group.inverse_failed_call[sequence];
    CallNumber seen = inverse.load(std::memory_order_acquire);
    while (seen < ~call && !inverse.compare_exchange_weak(seen, ~call, std::memory_order_acq_rel)) {
    }
  };
  fail_from(sequence_of(failure.call), failure.call);
  fail_from(other_sequence_of(failure.call), failure.other_call);
  local_.status.ring_all();
}

Failure GroupState::record(const Failure& found) {
  Failure failure = found;
  // What this rank has finished in the other sequence, the others may still finish too.
  const std::size_t other = other_sequence_of(failure.call);
  failure.other_call = failure.call == 0 ? 0 : number_of(other, place_of(ended(other)) + 1);
  adopt(failure);
  Failure first = cause();
  // After a loss the living may still exchange messages, and go wrong in their own way.
  if (first.kind == Failure::Kind::peer_lost && failure.kind != first.kind) first = failure;
  first.call = failure.call;
  first.other_call = failure.other_call;
  if (remote_ != nullptr) remote_->announce(first);
  return first;
}

bool GroupState::messages_have_failed() const {
  // Acquire, for the cause; see adopt().
  return local_.status.group().messages_failed.load(std::memory_order_acquire);
}

Failure GroupState::cause() const {
  // Acquire, for that slot's box; see adopt().
  const int first = local_.status.group().first_to_fail.load(std::memory_order_acquire);
  const std::string bytes = first == 0 ? "" : local_.status.slot(first - 1).failure.read();
  return wire::decode<Failure>(bytes).value_or(Failure{.message = "the group has been closed"});
}

void GroupState::leave(const std::string& how) {
  const std::scoped_lock lock(mutex_);
  RankSlot& slot = own_slot();
  if (slot.left.load(std::memory_order_relaxed)) return;  // Relaxed: only this rank writes it.
  const std::string leave_reason = shortened(how, decltype(RankSlot::leave_reason)::capacity);
  slot.leave_reason.write(leave_reason);
  slot.left.store(true, std::memory_order_release);  // Publishes all that this rank has posted.
  local_.status.ring_all();
  if (remote_ != nullptr) remote_->say_goodbye(leave_reason);
}

void GroupState::flush() const {
  if (remote_ != nullptr) remote_->flush();
}

std::optional<std::string> GroupState::departure(int rank) const {
  if (local_rank_of(rank) < 0) return remote_->departure(rank);
  const RankSlot& slot = local_.status.slot(local_rank_of(rank));
  const os::ProcessHandle& process = local_peer(rank).process;
  const bool ended = rank != me().rank && process.ended();
  // Acquire pairs with leave(). It is read second, since a rank leaves before it ends.
  if (slot.left.load(std::memory_order_acquire)) return slot.leave_reason.read();
  if (!ended) return std::nullopt;
  if (process.pid() == 0) return process.how_it_ended();
  return "(process " + std::to_string(process.pid()) + ") " + process.how_it_ended();
}

std::vector<Departure> GroupState::departures(const Ranks& ranks) const {
  std::vector<Departure> gone;
  for (const int rank : ranks) {
    if (auto how = departure(rank)) gone.push_back({rank, identity(rank).job_rank, *how});
  }
  return gone;
}

// Release and acquire: whoever sees that a main thread has made a call also sees its earlier ones.
void GroupState::note_asked(CallNumber call) const {
  own_slot().asked[sequence_of(call)].store(call, std::memory_order_relaxed);
  if (sequence_of(call) == index_of(Sequence::own) && os::on_main_thread()) {
    own_slot().asked_on_main_thread.store(call, std::memory_order_release);
  }
}

// Release and acquire on the number publish the time. Of racing waiters, either's time will do.
void GroupState::note_waiting(CallNumber call) const {
  GroupSlot& group = local_.status.group();
  std::atomic<CallNumber>& awaited = group.awaited_call[sequence_of(call)];
  if (remote_ != nullptr || awaited.load(std::memory_order_acquire) >= call) return;
  group.awaited_since[sequence_of(call)].store(Instant::clock::now() - tuning::yield_time,
                                               std::memory_order_relaxed);
  awaited.store(call, std::memory_order_release);
}

void GroupState::note_arrival(CallNumber call) const {
  const GroupSlot& group = local_.status.group();
  if (group.awaited_call[sequence_of(call)].load(std::memory_order_acquire) != call) return;
  process_state().note_late(group.awaited_since[sequence_of(call)].load(std::memory_order_relaxed),
                            Instant::clock::now());
}

Progress GroupState::progress(int rank) const {
  if (local_rank_of(rank) < 0) return remote_->progress(rank);
  const RankSlot& slot = local_.status.slot(local_rank_of(rank));
  const CallNumber on_main_thread = slot.asked_on_main_thread.load(std::memory_order_acquire);
  const CallNumber alone = slot.awaited_alone.load(std::memory_order_acquire);  // See its store.
  return {.own = slot.asked[index_of(Sequence::own)].load(std::memory_order_relaxed),
          .backend = slot.asked[index_of(Sequence::backend)].load(std::memory_order_relaxed),
          .own_on_main_thread = on_main_thread,
          .own_alone = alone,
          .suspended = slot.suspended.load(std::memory_order_relaxed)};
}

void GroupState::note_threads() const {
  RankSlot& slot = own_slot();
  const CallNumber call = slot.asked_on_main_thread.load(std::memory_order_relaxed);  // Its own.
  // Release: whoever sees this also sees the calls of the threads that have ended.
  slot.awaited_alone.store(call != 0 && process_state().has_one_thread() ? call : 0,
                           std::memory_order_release);
}

std::optional<CallNumber> GroupState::crossed_by(CallNumber call,
                                                 FunctionRef<bool()> in_backward) const {
  if (sequence_of(call) != index_of(Sequence::backend) || place_of(call) == 0) return std::nullopt;
  const auto crossing = [&](CallNumber Progress::* awaited) {
    const CallNumber next_own =
        number_of(index_of(Sequence::own), place_of(progress(me().rank).own) + 1);
    const bool crossed = std::ranges::any_of(everyone_, [&](int rank) {
      const Progress theirs = progress(rank);
      return theirs.*awaited >= next_own && theirs.backend < call;
    });
    return crossed ? std::optional(next_own) : std::nullopt;
  };
  const std::optional<CallNumber> suspected = crossing(&Progress::own_on_main_thread);
  if (!suspected || in_backward()) return suspected;
  return process_state().has_one_thread() ? crossing(&Progress::own_alone) : std::nullopt;
}

Ranks GroupState::late_for(CallNumber call) const {
  Ranks late = everyone_;
  std::erase_if(late, [&](int rank) { return progress(rank).has_reached(call); });
  return late;
}

void GroupState::report_mismatch(MismatchedCall mismatched) {
  if (wire::encode(mismatched).size() > decltype(RankSlot::description)::capacity) {
    mismatched.description.sends.clear();
    mismatched.description.expects.clear();
    mismatched.description.label = shortened(mismatched.description.label, tuning::KiB);
  }
  own_slot().description.write(wire::encode(mismatched));
  // A crossing that a waiting thread has noted reaches the other hosts with this description.
  mismatched.crossed =
      local_.status.group().mismatched_call[other_sequence_of(mismatched.call)].load(
          std::memory_order_relaxed);
  if (remote_ != nullptr) remote_->announce(mismatched);
  note_mismatch(mismatched.call, mismatched.crossed);
}

// Relaxed: a number only asks for descriptions, and those have their own locks.
void GroupState::note_mismatch(CallNumber call, CallNumber crossed) const {
  for (const CallNumber each : {call, crossed}) {
    if (each == 0) continue;
    local_.status.group().mismatched_call[sequence_of(each)].store(each, std::memory_order_relaxed);
  }
  local_.status.ring_all();
}

bool GroupState::has_mismatch(CallNumber call) const {
  return local_.status.group().mismatched_call[sequence_of(call)].load(std::memory_order_relaxed) ==
         call;
}

std::vector<std::optional<CallDescription>> GroupState::descriptions() const {
  std::vector<std::optional<CallDescription>> descriptions;
  for (const int rank : everyone_) {
    const auto mismatched = local_rank_of(rank) < 0
                                ? remote_->mismatched(rank)
                                : wire::decode<MismatchedCall>(
                                      local_.status.slot(local_rank_of(rank)).description.read());
    descriptions.push_back(mismatched ? std::optional(mismatched->description) : std::nullopt);
  }
  return descriptions;
}

}  // namespace instep::detail
