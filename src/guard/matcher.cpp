#include "guard/matcher.hpp"

#include <algorithm>

#include "diagnosis/patience.hpp"
#include "monitor/process_state.hpp"

namespace instep::detail {
namespace {

bool is_on_a_device(const Guard::Ticket& call) {
  return call && call->tracker && !call->is_refused() && !call->call.on_host;
}

}  // namespace

Matcher::Row& Matcher::Series::row(std::uint64_t number) {
  if (rows.size() < number - settled) rows.emplace_back();
  return rows[number - settled - 1];
}

Matcher::Matcher(GroupState& job, Engine& engine)
    : process_state_(job.process_state()), peers_(job.everyone().size()) {
  for (const int rank : job.everyone()) {
    if (rank != job.me().rank)
      peer(rank).link.emplace(engine.link(rank), job.local_rank_of(rank) >= 0);
  }
}

void Matcher::send(int job_rank, const Notice& notice) {
  NoticeLink& link = peer(job_rank).link.value();
  link.send(notice);
  if (link.has_unsent()) has_unsent_.store(true, std::memory_order_relaxed);
}

void Matcher::receive(int job_rank) {
  peer(job_rank).link.value().receive([&](const Notice& notice) {
    if (notice.kind == Notice::Kind::farewell) {
      peer(job_rank).said_farewell = true;
    } else {
      take(notice);
    }
  });
}

Matcher::Ticket Matcher::open(Ticket call) {
  const std::scoped_lock lock(mutex_);
  call->notice.position = ++positions_;
  if (call->is_from_any()) {
    open_from_any(*call);
    return call;
  }
  Series& series = series_[call->notice.series];
  if (Ticket refused = std::move(series.refused); refused && call->repeats(*refused)) {
    refused->refused.store(false, std::memory_order_relaxed);  // See is_refused().
    return refused;
  }
  if (series.unchecked) {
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
  Row& row = series.row(++series.made);
  row.own = call;
  call->heard = std::move(row.early);
  call->heard.reserve(peers.size());
  for (const Notice& theirs : call->heard) compare(call, theirs, series.made);
  settle(call->notice.series, series);
  for (const int rank : peers) {
    const int job_rank = call->group->job_rank(rank);
    if (peer(job_rank).link.value().is_local()) receive(job_rank);
  }
  return call;
}

/// Which message such a receive takes is the backend's secret until it has.
void Matcher::open_from_any(PendingCall& call) {
  call.agreed.store(true, std::memory_order_release);
  for (const int rank : call.peers()) {
    Notice notice;
    notice.kind = Notice::Kind::unchecked;
    notice.series = series_of(*call.group, call.call, rank, call.notice.rank);
    if (series_[notice.series].unchecked) continue;
    stop_checking(series_[notice.series]);
    send(call.group->job_rank(rank), notice);
  }
}

void Matcher::stop_checking(Series& series) {
  series.unchecked = true;
  for (const Row& row : std::exchange(series.rows, {})) {
    if (row.own) agree(*row.own);
  }
}

void Matcher::take(const Notice& notice) {
  Series& series = series_[notice.series];
  if (notice.kind == Notice::Kind::unchecked) stop_checking(series);
  if (series.unchecked) return;
  const auto rank =
      is_message(notice.summary.operation) ? 0 : static_cast<std::size_t>(notice.rank);
  if (series.heard.size() <= rank) series.heard.resize(rank + 1);
  const std::uint64_t number = ++series.heard[rank];
  Row& row = series.row(number);
  (row.own ? row.own->heard : row.early).push_back(notice);
  if (!row.own) return;
  compare(row.own, notice, number);
  settle(notice.series, series);
}

void Matcher::compare(const Ticket& call, const Notice& theirs, std::uint64_t number) {
  if (call->fits(theirs)) return;
  // A series' later calls disagree only as a result of its first that does.
  if (!dispute_) {
    dispute_ = {call, number, Instant::clock::now()};
  } else if (dispute_->call->notice.series == call->notice.series && number < dispute_->number) {
    dispute_ = {call, number, dispute_->since};
  }
  has_dispute_.store(true, std::memory_order_relaxed);
}

/// After a dispute nothing counts as agreed, so whoever waits gets the verdict.
void Matcher::settle(std::uint64_t key, Series& series) {
  bool of_messages = false;
  for (; !dispute_ && !series.rows.empty(); series.rows.pop_front(), ++series.settled) {
    const Ticket& call = series.rows.front().own;
    if (!call || call->heard.size() < call->peers().size()) break;
    agree(*call);
    of_messages = call->is_message();
    if (!of_messages && !call->heard.empty()) {
      const Instant first = std::ranges::min_element(call->heard, {}, &Notice::made)->made;
      process_state_.note_late(first, call->notice.made);
    }
  }
  // A program may use each tag only once.
  if (of_messages && series.rows.empty() && !series.refused) series_.erase(key);
}

void Matcher::agree(PendingCall& call) {
  call.agreed.store(true, std::memory_order_release);  // See is_agreed().
  unagreed_.fetch_sub(1, std::memory_order_relaxed);
}

void Matcher::refuse(const Ticket& call) {
  const std::scoped_lock lock(mutex_);
  call->refused.store(true, std::memory_order_relaxed);  // See is_refused().
  series_[call->notice.series].refused = call;
}

std::pair<std::uint64_t, bool> Matcher::track(const Ticket& call,
                                              const std::shared_ptr<Tracker>& tracker,
                                              std::uint64_t stream) {
  const std::scoped_lock lock(mutex_);
  const bool is_first = !call->tracker;
  if (call->tracker != tracker) call->tracker = tracker;
  call->holds_up = stream;
  return {++positions_, is_first};
}

void Matcher::exchange() {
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

void Matcher::say_farewell() {
  const std::scoped_lock lock(mutex_);
  Notice notice;
  notice.kind = Notice::Kind::farewell;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (peer(rank).link) send(rank, notice);
  }
}

std::optional<Failure> Matcher::verdict() {
  if (!has_dispute()) return std::nullopt;
  const std::scoped_lock lock(mutex_);
  const auto& [call, number, since] = dispute_.value();
  if (call->heard.size() < call->peers().size() &&
      Instant::clock::now() - since < patience::for_descriptions) {
    return std::nullopt;
  }
  Failure failure = call->explain_mismatch(number);
  failure.call = 0;
  return failure;
}

std::vector<Notice> Matcher::heard(const PendingCall& call) {
  const std::scoped_lock lock(mutex_);
  return call.heard;
}

Ranks Matcher::unheard(const PendingCall& call) {
  if (call.is_agreed()) return {};
  Ranks ranks(call.peers().begin(), call.peers().end());
  const std::scoped_lock lock(mutex_);
  for (const Notice& notice : call.heard) std::erase(ranks, notice.rank);
  return ranks;
}

bool Matcher::has_said_farewell(int job_rank) {
  const std::scoped_lock lock(mutex_);
  return peer(job_rank).said_farewell;
}

bool Matcher::has_unsent_for(int job_rank) {
  const std::scoped_lock lock(mutex_);
  const std::optional<NoticeLink>& link = peer(job_rank).link;
  return link && link->has_unsent();
}

Matcher::Ticket Matcher::first_holding_up(std::uint64_t stream) {
  const std::scoped_lock lock(mutex_);
  Ticket first;
  for (const auto& [key, series] : series_) {
    const auto row = std::ranges::find_if(series.rows, [&](const Row& each) {
      return is_on_a_device(each.own) && each.own->receives() && each.own->holds_up == stream;
    });
    if (row == series.rows.end()) continue;
    if (!first || row->own->notice.position < first->notice.position) first = row->own;
  }
  return first;
}

std::vector<std::pair<Matcher::Ticket, std::shared_ptr<Tracker>>> Matcher::first_of_each_series(
    bool receives) {
  const std::scoped_lock lock(mutex_);
  std::vector<std::pair<Ticket, std::shared_ptr<Tracker>>> firsts;
  for (const auto& [key, series] : series_) {
    const auto row = std::ranges::find_if(series.rows, [&](const Row& each) {
      return is_on_a_device(each.own) && each.own->receives() == receives;
    });
    if (row != series.rows.end()) firsts.emplace_back(row->own, row->own->tracker);
  }
  return firsts;
}

}  // namespace instep::detail
