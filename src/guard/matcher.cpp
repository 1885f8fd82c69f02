#include "guard/matcher.hpp"

#include <algorithm>
#include <bit>

#include "diagnosis/patience.hpp"
#include "monitor/process_state.hpp"

namespace instep::detail {
namespace {

/// After a step of a tally, the next one is looked for often for this long.
constexpr std::chrono::milliseconds eager_time{100};
/// A rank keeps the presences of this many calls of a series, which need not be of its own groups.
constexpr std::size_t most_presences = 256;

bool is_on_a_device(const Guard::Ticket& call) {
  return call && call->tracker && !call->is_refused() && !call->call.on_host;
}

}  // namespace

Matcher::Row& Matcher::Series::row(std::uint64_t number) {
  while (rows.size() < number - settled) rows.emplace_back();
  return rows[number - settled - 1];
}

Matcher::Matcher(GroupState& job, Engine& engine)
    : process_state_(job.process_state()), me_(job.me().rank), peers_(job.everyone().size()) {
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
      take(job_rank, notice);
    }
  });
}

Matcher::Ticket Matcher::open(Ticket call) {
  const std::scoped_lock lock(mutex_);
  call->notice.position = ++positions_;
  timeout_ = call->call.timeout;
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
  call->notice.number = ++series.made;
  tell(*call, true);

  unagreed_.fetch_add(1, std::memory_order_relaxed);
  Row& row = series.row(series.made);
  row.own = call;
  row.first_made = std::min(row.first_made, call->notice.made);
  call->heard = std::move(row.early);
  for (const Notice& theirs : call->heard) compare(call, theirs, series.made);
  if (call->is_tallied()) {
    series.tallying = call->group;
    row.balance = call->balance();
    if (row.tells_all) tell(*call, false);
    if (dispute_) tell_all(row);
    advance(row);
  } else if (call->group->spans_hosts()) {
    tell(*call, false);
  }
  settle(call->notice.series, series);
  for (const int rank : call->peers()) {
    const int job_rank = call->group->job_rank(rank);
    if (peer(job_rank).link.value().is_local()) receive(job_rank);
  }
  return call;
}

void Matcher::tell(PendingCall& call, bool on_this_host) {
  for (const int rank : call.peers()) {
    const int job_rank = call.group->job_rank(rank);
    if (peer(job_rank).link.value().is_local() != on_this_host) continue;
    call.notice.sends = call.sends(rank);
    call.notice.expects = call.expects(rank);
    send(job_rank, call.notice);
  }
}

/// Before the call has been made, this only says that it shall.
void Matcher::tell_all(Row& row) {
  if (std::exchange(row.tells_all, true) || !row.own || !row.own->is_tallied()) return;
  tell(*row.own, false);
}

void Matcher::tell_settled(int job_rank, std::uint64_t key, const Series& series) {
  Notice notice;
  notice.kind = Notice::Kind::settled;
  notice.series = key;
  notice.number = series.settled;
  send(job_rank, notice);
}

void Matcher::advance(Row& row) {
  const PendingCall& call = *row.own;
  tallying_until_.store(Instant::clock::now() + eager_time, std::memory_order_relaxed);
  const auto send_step = [&](int to, int step, std::uint64_t sum) {
    Notice notice;
    notice.kind = Notice::Kind::tally;
    notice.step = static_cast<std::int8_t>(step);
    notice.series = call.notice.series;
    notice.number = call.notice.number;
    notice.fingerprint = sum;
    notice.made = row.first_made;
    send(call.group->job_rank(to), notice);
  };
  if (!row.tally.advance(call.group->me(), row.balance, send_step)) return;
  row.is_balanced = row.tally.sum(row.balance) == 0;
  if (!row.is_balanced) tell_all(row);
}

/// Along a binomial tree from its origin. There is one each way round, so a rank may be stopped.
void Matcher::pass_on(const Notice& presence) {
  const auto size = static_cast<int>(peers_.size());
  const int way = presence.step > 0 ? 1 : -1;
  const int place = ((way * (me_ - presence.origin)) + size) % size;
  for (int further = 1 << std::bit_width(static_cast<unsigned>(place)); place + further < size;
       further *= 2) {
    send((me_ + size + (way * further)) % size, presence);
  }
}

void Matcher::announce(PendingCall& call) {
  if (!call.is_tallied()) return;
  const std::scoped_lock lock(mutex_);
  announce_locked(call);
}

void Matcher::announce_locked(PendingCall& call) {
  if (std::exchange(call.is_announced, true)) return;
  Notice presence = call.notice;
  presence.kind = Notice::Kind::presence;
  presence.origin = me_;
  presence.sends = std::numeric_limits<std::uint64_t>::max();  // The least that any peer gets.
  for (const int rank : call.peers()) presence.sends = std::min(presence.sends, call.sends(rank));
  for (const int way : {1, -1}) {
    presence.step = static_cast<std::int8_t>(way);
    pass_on(presence);
  }
}

void Matcher::announce_stalled(bool some_have_gone) {
  const Instant now = Instant::clock::now();
  const std::scoped_lock lock(mutex_);
  for (auto& [key, series] : series_) {
    if (!series.tallying || series.settled == series.made) continue;
    const PendingCall& first = *series.rows.front().own;
    if (Seconds(now - first.notice.made) < stalls_after(first)) continue;
    for (Row& row : series.rows) {
      if (!row.own) break;
      announce_locked(*row.own);
      if (some_have_gone) tell_all(row);  // The trees may be broken.
    }
    const auto present = series.present.find(first.notice.number);
    if (present == series.present.end()) continue;
    for (const auto& [rank, theirs] : present->second) {
      if (theirs.fingerprint != first.notice.fingerprint) tell_all(series.rows.front());
    }
  }
}

void Matcher::take_presence(Series& series, const Notice& notice) {
  pass_on(notice);
  series.reached[notice.rank] = std::max(series.reached[notice.rank], notice.number);
  series.present[notice.number].emplace(notice.rank, notice);
  if (series.present.size() > most_presences) series.present.erase(series.present.begin());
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

void Matcher::take(int sender, const Notice& notice) {
  using enum Notice::Kind;
  Series& series = series_[notice.series];
  if (notice.kind == unchecked) stop_checking(series);
  if (series.unchecked) return;
  if (notice.kind == presence) return take_presence(series, notice);
  if (notice.kind == settled) {
    series.vouched = std::max(series.vouched, notice.number);
    return settle(notice.series, series);
  }
  const bool is_from_afar = notice.kind == call && !peer(sender).link.value().is_local();
  const std::uint64_t number =
      notice.kind == call && is_message(notice.summary.operation) ? ++series.heard : notice.number;
  if (number <= series.settled) {
    if (is_from_afar) tell_settled(sender, notice.series, series);
    return;
  }
  Row& row = series.row(number);
  row.first_made = std::min(row.first_made, notice.made);
  if (notice.kind == tally) {
    row.tally.take(notice.step, notice.fingerprint);
    if (row.own) advance(row);
  } else {
    (row.own ? row.own->heard : row.early).push_back(notice);
    if (row.own) compare(row.own, notice, number);
    if (is_from_afar || dispute_) tell_all(row);
  }
  if (row.own) settle(notice.series, series);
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
    const Row& row = series.rows.front();
    const Ticket& call = row.own;
    if (!call || (call->heard.size() < call->peers().size() && !row.is_balanced &&
                  series.vouched <= series.settled)) {
      break;
    }
    agree(*call);
    of_messages = call->is_message();
    if (!of_messages) process_state_.note_late(row.first_made, call->notice.made);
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
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    if (peer(rank).link) receive(rank);
  }
  if (!has_unsent()) return;
  bool has_unsent = false;
  for (Peer& each : peers_) {  // Last, since what has come may be due to go on.
    if (!each.link) continue;
    each.link->flush();
    has_unsent = has_unsent || each.link->has_unsent();
  }
  has_unsent_.store(has_unsent, std::memory_order_relaxed);
}

void Matcher::leave(bool has_finished) {
  const std::scoped_lock lock(mutex_);
  if (positions_ == 0) return;  // Spares a job without guarded calls the connections.
  for (auto& [key, series] : series_) {
    if (!series.tallying) continue;
    for (const int rank : series.tallying->others()) {
      tell_settled(series.tallying->job_rank(rank), key, series);
    }
    for (Row& row : series.rows) tell_all(row);
  }
  Notice notice;
  notice.kind = Notice::Kind::farewell;
  for (int rank = 0; has_finished && rank < std::ssize(peers_); ++rank) {
    if (peer(rank).link) send(rank, notice);
  }
}

Timeout Matcher::timeout() {
  const std::scoped_lock lock(mutex_);
  return timeout_;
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
  if (!call.is_tallied()) return call.heard;
  const auto& present = series_[call.notice.series].present;
  const auto found = present.find(call.notice.number);
  auto by_rank = found == present.end() ? std::map<int, Notice>() : found->second;
  for (const Notice& notice : call.heard) by_rank[notice.rank] = notice;
  std::vector<Notice> notices;
  notices.reserve(by_rank.size());
  for (const auto& [rank, notice] : by_rank) notices.push_back(notice);
  return notices;
}

Ranks Matcher::unheard(const PendingCall& call) {
  if (call.is_agreed()) return {};
  Ranks ranks(call.peers().begin(), call.peers().end());
  const std::scoped_lock lock(mutex_);
  for (const Notice& notice : call.heard) std::erase(ranks, notice.rank);
  if (!call.is_tallied()) return ranks;
  for (const auto& [rank, number] : series_[call.notice.series].reached) {
    if (number >= call.notice.number) std::erase(ranks, rank);
  }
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
