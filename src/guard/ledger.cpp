#include "guard/ledger.hpp"

#include <algorithm>

#include "monitor/process_state.hpp"

namespace instep::detail {
namespace {

bool is_on_a_device(const Guard::Ticket& call) {
  return call && call->tracker && !call->is_refused() && !call->call.on_host;
}

}  // namespace

Ledger::Row& Ledger::Lane::row(std::uint64_t number) {
  if (rows.size() < number - settled) rows.emplace_back();
  return rows[number - settled - 1];
}

Ledger::Ledger(GroupState& job, Engine& engine)
    : process_state_(job.process_state()), peers_(job.everyone().size()) {
  for (const int rank : job.everyone()) {
    if (rank != job.me().rank)
      peer(rank).link.emplace(engine.link(rank), job.local_rank_of(rank) >= 0);
  }
}

void Ledger::send(int job_rank, const Notice& notice) {
  NoticeLink& link = peer(job_rank).link.value();
  link.send(notice);
  if (link.has_unsent()) has_unsent_.store(true, std::memory_order_relaxed);
}

void Ledger::receive(int job_rank) {
  peer(job_rank).link.value().receive([&](const Notice& notice) {
    if (notice.kind == Notice::Kind::farewell) {
      peer(job_rank).said_farewell = true;
    } else {
      take(notice);
    }
  });
}

Ledger::Ticket Ledger::open(Ticket call) {
  const std::scoped_lock lock(mutex_);
  call->notice.position = ++positions_;
  if (call->is_from_any()) {
    open_from_any(*call);
    return call;
  }
  Lane& lane = lanes_[call->notice.lane];
  if (Ticket refused = std::move(lane.refused); refused && call->repeats(*refused)) {
    refused->refused.store(false, std::memory_order_relaxed);  // See is_refused().
    return refused;
  }
  if (lane.unchecked) {
    call->agreed.store(true, std::memory_order_release);
    return call;
  }
  const std::span<const int> peers = call->peers();
  for (const int rank : peers) {
    call->notice.sends = call->sends(rank);
    call->notice.expects = call->expects(rank);
    send(call->group->job_rank(rank), call->notice);
  }

  unagreed_.fetch_add(1, std::memory_order_relaxed);
  Row& row = lane.row(++lane.made);
  row.own = call;
  call->heard = std::move(row.early);
  call->heard.reserve(peers.size());
  for (const Notice& theirs : call->heard) compare(call, theirs, lane.made);
  settle(call->notice.lane, lane);
  for (const int rank : peers) {
    const int job_rank = call->group->job_rank(rank);
    if (peer(job_rank).link.value().is_local()) receive(job_rank);
  }
  return call;
}

/// Which message such a receive takes is the backend's secret until it has.
void Ledger::open_from_any(PendingCall& call) {
  call.agreed.store(true, std::memory_order_release);
  for (const int rank : call.peers()) {
    Notice notice;
    notice.kind = Notice::Kind::unchecked;
    notice.lane = lane_of(*call.group, call.call, rank, call.notice.rank);
    if (lanes_[notice.lane].unchecked) continue;
    stop_checking(lanes_[notice.lane]);
    send(call.group->job_rank(rank), notice);
  }
}

void Ledger::stop_checking(Lane& lane) {
  lane.unchecked = true;
  for (const Row& row : std::exchange(lane.rows, {})) {
    if (row.own) agree(*row.own);
  }
}

void Ledger::take(const Notice& notice) {
  Lane& lane = lanes_[notice.lane];
  if (notice.kind == Notice::Kind::unchecked) stop_checking(lane);
  if (lane.unchecked) return;
  const auto rank =
      is_message(notice.summary.operation) ? 0 : static_cast<std::size_t>(notice.rank);
  if (lane.heard.size() <= rank) lane.heard.resize(rank + 1);
  const std::uint64_t number = ++lane.heard[rank];
  Row& row = lane.row(number);
  (row.own ? row.own->heard : row.early).push_back(notice);
  if (!row.own) return;
  compare(row.own, notice, number);
  settle(notice.lane, lane);
}

void Ledger::compare(const Ticket& call, const Notice& theirs, std::uint64_t number) {
  if (call->fits(theirs)) return;
  // A lane's later calls disagree only as a result of its first that does.
  if (!dispute_) {
    dispute_ = {call, number, Instant::clock::now()};
  } else if (dispute_->call->notice.lane == call->notice.lane && number < dispute_->number) {
    dispute_ = {call, number, dispute_->since};
  }
  has_dispute_.store(true, std::memory_order_relaxed);
}

/// After a dispute nothing counts as agreed, so whoever waits gets the verdict.
void Ledger::settle(std::uint64_t key, Lane& lane) {
  bool of_messages = false;
  for (; !dispute_ && !lane.rows.empty(); lane.rows.pop_front(), ++lane.settled) {
    const Ticket& call = lane.rows.front().own;
    if (!call || call->heard.size() < call->peers().size()) break;
    agree(*call);
    of_messages = call->is_message();
    if (!of_messages && !call->heard.empty()) {
      const Instant first = std::ranges::min_element(call->heard, {}, &Notice::made)->made;
      process_state_.note_late(first, call->notice.made);
    }
  }
  // A program may use each tag only once.
  if (of_messages && lane.rows.empty() && !lane.refused) lanes_.erase(key);
}

void Ledger::agree(PendingCall& call) {
  call.agreed.store(true, std::memory_order_release);  // See is_agreed().
  unagreed_.fetch_sub(1, std::memory_order_relaxed);
}

void Ledger::refuse(const Ticket& call) {
  const std::scoped_lock lock(mutex_);
  call->refused.store(true, std::memory_order_relaxed);  // See is_refused().
  lanes_[call->notice.lane].refused = call;
}

std::pair<std::uint64_t, bool> Ledger::track(const Ticket& call,
                                             const std::shared_ptr<Tracker>& tracker,
                                             std::uint64_t stream) {
  const std::scoped_lock lock(mutex_);
  const bool is_first = !call->tracker;
  if (call->tracker != tracker) call->tracker = tracker;
  call->holds_up = stream;
  return {++positions_, is_first};
}

void Ledger::exchange() {
  const std::scoped_lock lock(mutex_);
  bool has_unsent = false;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    std::optional<NoticeLink>& link = peer(rank).link;
    if (!link) continue;
    link->flush();
    has_unsent = has_unsent || link->has_unsent();
    receive(rank);
  }
  has_unsent_.store(has_unsent, std::memory_order_relaxed);
}

void Ledger::say_farewell() {
  const std::scoped_lock lock(mutex_);
  Notice notice;
  notice.kind = Notice::Kind::farewell;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (peer(rank).link) send(rank, notice);
  }
}

std::optional<Failure> Ledger::verdict() {
  if (!has_dispute()) return std::nullopt;
  const std::scoped_lock lock(mutex_);
  const auto& [call, number, since] = dispute_.value();
  if (call->heard.size() < call->peers().size() &&
      Instant::clock::now() - since < patience_for_descriptions) {
    return std::nullopt;
  }
  Failure failure = call->explain_mismatch(number);
  failure.call = 0;
  return failure;
}

std::vector<Notice> Ledger::heard(const PendingCall& call) {
  const std::scoped_lock lock(mutex_);
  return call.heard;
}

Ranks Ledger::unheard(const PendingCall& call) {
  if (call.is_agreed()) return {};
  Ranks ranks(call.peers().begin(), call.peers().end());
  const std::scoped_lock lock(mutex_);
  for (const Notice& notice : call.heard) std::erase(ranks, notice.rank);
  return ranks;
}

bool Ledger::has_said_farewell(int job_rank) {
  const std::scoped_lock lock(mutex_);
  return peer(job_rank).said_farewell;
}

bool Ledger::has_unsent_for(int job_rank) {
  const std::scoped_lock lock(mutex_);
  const std::optional<NoticeLink>& link = peer(job_rank).link;
  return link && link->has_unsent();
}

Ledger::Ticket Ledger::first_holding_up(std::uint64_t stream) {
  const std::scoped_lock lock(mutex_);
  Ticket first;
  for (const auto& [key, lane] : lanes_) {
    const auto row = std::ranges::find_if(lane.rows, [&](const Row& each) {
      return is_on_a_device(each.own) && each.own->receives() && each.own->holds_up == stream;
    });
    if (row == lane.rows.end()) continue;
    if (!first || row->own->notice.position < first->notice.position) first = row->own;
  }
  return first;
}

std::vector<std::pair<Ledger::Ticket, std::shared_ptr<Tracker>>> Ledger::first_of_each_lane(
    bool receives) {
  const std::scoped_lock lock(mutex_);
  std::vector<std::pair<Ticket, std::shared_ptr<Tracker>>> firsts;
  for (const auto& [key, lane] : lanes_) {
    const auto row = std::ranges::find_if(lane.rows, [&](const Row& each) {
      return is_on_a_device(each.own) && each.own->receives() == receives;
    });
    if (row != lane.rows.end()) firsts.emplace_back(row->own, row->own->tracker);
  }
  return firsts;
}

}  // namespace instep::detail
