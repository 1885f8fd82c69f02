#include "monitor/group_state.hpp"

#include <algorithm>
#include <numeric>
#include <thread>

#include "call/wire.hpp"
#include "monitor/board.hpp"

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

GroupState::GroupState(ProcessState& process_state, std::string name, Position me, std::uint64_t id,
                       LocalRanks local)
    : Members(process_state, std::move(name), me),
      id_(id),
      local_(std::move(local)),
      local_ranks_(static_cast<std::size_t>(me.size), -1),
      everyone_(static_cast<std::size_t>(me.size)) {
  for (int slot = 0; const int rank : local_.ranks)
    local_ranks_[static_cast<std::size_t>(rank)] = slot++;
  std::iota(everyone_.begin(), everyone_.end(), 0);
}

Identity GroupState::identity(int rank) const {
  return local_rank_of(rank) < 0 ? remote_->state(rank).identity
                                 : local_.status.slot(local_rank_of(rank)).identity;
}

void GroupState::await_answers(const Ranks& ranks) {
  if (remote_ == nullptr) return;
  remote_->inquire();
  const auto deadline = std::chrono::steady_clock::now() + patience_for_answers;
  for (const int rank : ranks) {
    while (local_rank_of(rank) < 0 && !remote_->state(rank).answered && !remote_->departure(rank) &&
           std::chrono::steady_clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
}

std::vector<PeerState> GroupState::states(const Ranks& ranks) {
  await_answers(ranks);
  std::vector<PeerState> states;
  for (const int rank : ranks) {
    PeerState state{.rank = rank, .job_rank = identity(rank).job_rank};
    if (local_rank_of(rank) < 0) {
      RemoteState far = remote_->state(rank);
      state.report = std::move(far.report);
      state.silent = !far.answered;
    } else {
      state.report = read_board(local_peer(rank).board);
      state.stopped = local_peer(rank).process.stopped();
    }
    states.push_back(std::move(state));
  }
  return states;
}

void GroupState::collect(Reports& reports) {
  if (remote_ != nullptr) remote_->inquire();
  for (const int rank : everyone_) {
    const std::uint64_t process = identity(rank).process;
    if (reports.contains(process)) continue;
    if (local_rank_of(rank) < 0 && remote_->departure(rank)) continue;
    auto report =
        local_rank_of(rank) < 0 ? remote_->state(rank).report : read_board(local_peer(rank).board);
    if (report) reports.emplace(process, std::move(*report));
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
  std::uint64_t seen = group.inverse_failed_call.load(std::memory_order_acquire);
  while (seen < ~failure.call && !group.inverse_failed_call.compare_exchange_weak(
                                     seen, ~failure.call, std::memory_order_acq_rel)) {
  }
  local_.status.ring_all();
}

Failure GroupState::record(const Failure& failure) {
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

std::optional<std::string> GroupState::departure(int rank) const {
  if (local_rank_of(rank) < 0) return remote_->departure(rank);
  const RankSlot& slot = local_.status.slot(local_rank_of(rank));
  const os::ProcessHandle& process = local_peer(rank).process;
  const bool ended = rank != me().rank && process.ended();
  // Acquire pairs with leave(). It is read second, since a rank leaves before it ends.
  if (slot.left.load(std::memory_order_acquire)) return slot.leave_reason.read();
  if (!ended) return std::nullopt;
  return "(process " + std::to_string(process.pid()) + ") " + process.how_it_ended();
}

std::vector<Departure> GroupState::departures(const Ranks& ranks) const {
  std::vector<Departure> gone;
  for (const int rank : ranks) {
    if (auto how = departure(rank)) gone.push_back({rank, identity(rank).job_rank, *how});
  }
  return gone;
}

Ranks GroupState::late_for(std::uint64_t call) const {
  Ranks late = everyone_;
  std::erase_if(late, [&](int rank) {
    if (local_rank_of(rank) < 0) return remote_->state(rank).asked >= call;
    // Relaxed: it only names ranks, and guards no data.
    return local_.status.slot(local_rank_of(rank)).asked.load(std::memory_order_relaxed) >= call;
  });
  return late;
}

void GroupState::report_mismatch(MismatchedCall mismatched) {
  if (wire::encode(mismatched).size() > decltype(RankSlot::description)::capacity) {
    mismatched.description.sends.clear();
    mismatched.description.expects.clear();
    mismatched.description.label = shortened(mismatched.description.label, tuning::KiB);
  }
  own_slot().description.write(wire::encode(mismatched));
  if (remote_ != nullptr) remote_->announce(mismatched);
  note_mismatch(mismatched.call);
}

// Relaxed: the number is only a summons, and the descriptions have their own locks.
void GroupState::note_mismatch(std::uint64_t call) const {
  local_.status.group().mismatched_call.store(call, std::memory_order_relaxed);
  local_.status.ring_all();
}

bool GroupState::has_mismatch(std::uint64_t call) const {
  return local_.status.group().mismatched_call.load(std::memory_order_relaxed) == call;
}

std::vector<std::optional<CallDescription>> GroupState::descriptions(std::uint64_t call) const {
  std::vector<std::optional<CallDescription>> descriptions;
  for (const int rank : everyone_) {
    const auto mismatched = local_rank_of(rank) < 0
                                ? remote_->state(rank).mismatched
                                : wire::decode<MismatchedCall>(
                                      local_.status.slot(local_rank_of(rank)).description.read());
    const bool current = mismatched && mismatched->call == call;
    descriptions.push_back(current ? std::optional(mismatched->description) : std::nullopt);
  }
  return descriptions;
}

}  // namespace instep::detail
