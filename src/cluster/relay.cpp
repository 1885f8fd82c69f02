#include "cluster/relay.hpp"

#include <algorithm>
#include <bit>

#include "call/tuning.hpp"
#include "diagnosis/patience.hpp"
#include "monitor/process_state.hpp"

namespace instep::detail {
namespace {

using std::chrono::milliseconds;

/// What comes within this time is passed on in one frame.
constexpr milliseconds between_relays{10};
constexpr std::size_t most_awaited_in_an_answer = 32;
/// A neighbour with so much unsent is stopped, and gets no answers: later ones replace them.
constexpr std::size_t most_backlog = 2 * tuning::message_window;

/// A cycle through some of those that all are needed is still a cycle.
void shorten(WaitReport& wait) {
  if (wait.awaited.size() <= most_awaited_in_an_answer) return;
  wait.awaited.resize(wait.any ? 0 : most_awaited_in_an_answer);
}

}  // namespace

Relay::Relay(GroupState& group_state, Inbox& inbox, std::vector<Contact> contacts,
             Seconds host_timeout)
    : group_state_(group_state),
      inbox_(inbox),
      contacts_(std::move(contacts)),
      me_(group_state.me().rank),
      host_timeout_(std::chrono::duration_cast<Instant::duration>(
          std::min<Seconds>(host_timeout, std::chrono::years(1)))),
      peers_(contacts_.size()) {
  const int size = group_state.me().size;
  for (int distance = 1; distance < size; distance *= 2) {
    neighbours_.insert({(me_ + distance) % size, (me_ + size - distance) % size});
  }
  for (const int rank : neighbours_) peer(rank).owes_goodbye = true;
}

void Relay::greet_neighbours() {
  const std::scoped_lock lock(mutex_);
  for (const int rank : neighbours_) post(rank, Topic::news, wire::encode(News{}));
}

void Relay::send(int rank, Topic topic, std::string_view body, std::string_view tail) {
  const std::scoped_lock lock(mutex_);
  if (!goodbye_) post(rank, topic, body, tail);
}

void Relay::post(int rank, Topic topic, std::string_view body, std::string_view tail) {
  if (peer(rank).is_gone) return;
  peer(rank).is_addressee = true;
  const Heading heading{topic, {inbox_.id(), me_}, {contact(rank).inbox, rank}};
  inbox_.channel().send(contact(rank).endpoint, heading, body, tail);
}

RemoteState Relay::state(int rank) const {
  const std::scoped_lock lock(mutex_);
  const std::optional<RankStatus>& answer = peer(rank).answer;
  return answer ? RemoteState{answer->report, answer->inquiry >= urgent_inquiry_} : RemoteState{};
}

Progress Relay::progress(int rank) const {
  const std::scoped_lock lock(mutex_);
  const std::optional<RankStatus>& answer = peer(rank).answer;
  return answer ? answer->progress : Progress{};
}

std::optional<MismatchedCall> Relay::mismatched(int rank) const {
  const std::scoped_lock lock(mutex_);
  return peer(rank).mismatched;
}

std::optional<std::string> Relay::departure(int rank) const {
  const std::scoped_lock lock(mutex_);
  const Peer& of = peer(rank);
  return of.is_gone ? std::optional(of.departure.value().how) : std::nullopt;
}

Ranks Relay::missing_from(CallNumber call) const {
  const std::scoped_lock lock(mutex_);
  Ranks missing;
  for (const int rank : departed_) {
    const DepartureNews& departure = peer(rank).departure.value();
    const bool has_missed =
        departure.kind == DepartureNews::Kind::left
            ? departure.ended.at(sequence_of(call)) < call
            : departure.kind == DepartureNews::Kind::died &&
                  Instant::clock::now() - patience::after_a_death > peer(rank).gone_from;
    if (has_missed) missing.push_back(rank);
  }
  return missing;
}

void Relay::note_call(const HostCall& call) {
  const std::scoped_lock lock(mutex_);
  calls_[sequence_of(call.call)] = call;
}

void Relay::inquire(bool urgent) {
  const std::scoped_lock lock(mutex_);
  if (!urgent && Instant::clock::now() - inquired_at_ < tuning::between_inquiries(peers_.size()))
    return;
  answer(inquiry_ + 1);
  if (urgent) urgent_inquiry_ = inquiry_;
  spread_soon();
}

void Relay::answer(std::uint64_t inquiry) {
  inquiry_ = inquiry;
  inquired_at_ = Instant::clock::now();
  group_state_.process_state().set_lagging(ProcessState::Lag::control,
                                           inbox_.channel().is_lagging());
  Report report = read_board(group_state_.process_state().board().memory()).value_or(Report{});
  std::ranges::for_each(report.waits, shorten);
  take(RankStatus{
      me_, inquiry, group_state_.progress(me_), std::move(report), {calls_[0], calls_[1]}});
}

void Relay::announce(const Failure& failure) {
  const std::scoped_lock lock(mutex_);
  take(failure);
  spread();
}

void Relay::announce(const MismatchedCall& mismatched) {
  const std::scoped_lock lock(mutex_);
  peer(me_).mismatched = mismatched;
  unspread_.described.push_back({me_, mismatched});
  spread();
}

void Relay::say_goodbye(const std::string& how) {
  const std::scoped_lock lock(mutex_);
  if (goodbye_) return;
  DepartureNews departure{
      me_, DepartureNews::Kind::left, how, {group_state_.ended(0), group_state_.ended(1)}};
  for (const int rank : group_state_.everyone()) {
    if (peer(rank).is_addressee) departure.addressees.push_back(rank);
  }
  News news = std::exchange(unspread_, {});
  news.failures = failures_;
  news.departures.push_back(departure);
  goodbye_ = wire::encode(news);
  for (const int rank : departure.addressees) post(rank, Topic::news, goodbye_.value());
}

void Relay::flush() {
  const Instant end =
      Instant::clock::now() + (group_state_.has_ended() ? patience::at_leaving : host_timeout_);
  for (std::chrono::microseconds pause(50);
       !inbox_.channel().is_delivered(inbox_.id()) && Instant::clock::now() < end;
       pause = std::min<std::chrono::microseconds>(2 * pause, tuning::tick)) {
    std::this_thread::sleep_for(pause);
  }
}

void Relay::on_frame_from(int rank) {
  const std::scoped_lock lock(mutex_);
  peer(rank).owes_goodbye = true;
  if (goodbye_ && !peer(rank).is_addressee) post(rank, Topic::news, goodbye_.value());
}

void Relay::on_news(int rank, const News& news) {
  // Without the lock, since the group's state calls back under its own.
  for (const Failure& failure : news.failures) group_state_.adopt(failure);
  for (const DepartureNews& departure : news.departures) {
    if (departure.rank != me_ || departure.kind == DepartureNews::Kind::left) continue;
    if (group_state_.departures({me_}).empty()) {
      abandon(group_state_, "was given up by another rank, which found that it " + departure.how);
    }
  }

  const std::scoped_lock lock(mutex_);
  for (const Failure& failure : news.failures) take(failure);
  for (const Described& described : news.described) {
    std::optional<MismatchedCall>& known = peer(described.rank).mismatched;
    if (known && std::tie(known->call, known->crossed) >=
                     std::tie(described.mismatched.call, described.mismatched.crossed)) {
      continue;
    }
    known = unspread_.described.emplace_back(described).mismatched;
    group_state_.note_mismatch(known->call, known->crossed);
  }
  for (const DepartureNews& departure : news.departures) {
    Instant::duration delay = patience::for_last_frames;
    if (departure.kind == DepartureNews::Kind::left) {
      const bool is_due =
          departure.rank != rank && std::ranges::count(departure.addressees, me_) > 0;
      delay = is_due ? host_timeout_ : Instant::duration();
    }
    take(departure, delay);
  }
  for (const RankStatus& theirs : news.answers) {
    take(theirs);
    if (theirs.inquiry > inquiry_) answer(theirs.inquiry);
  }
  settle_departures();
  spread_soon();
}

void Relay::on_closed(int rank) {
  const std::scoped_lock lock(mutex_);
  take({rank, DepartureNews::Kind::vanished, "has left the group"}, patience::for_last_frames);
  settle_departures();
  spread_soon();
}

void Relay::on_loss(std::uint64_t process_id, const std::string& how) {
  const std::scoped_lock lock(mutex_);
  for (const int rank : group_state_.everyone()) {
    if (contact(rank).endpoint.process_id != process_id) continue;
    take({rank, peer(rank).owes_goodbye ? DepartureNews::Kind::died : DepartureNews::Kind::vanished,
          how},
         {});
  }
  settle_departures();
  spread_soon();
}

void Relay::on_alarm(Instant read_at) {
  const std::scoped_lock lock(mutex_);
  settle_departures(read_at);
  spread_soon();
}

void Relay::take(const Failure& failure) {
  const auto is_alike = [&](const Failure& known) {
    return std::tie(known.kind, known.call, known.other_call) ==
           std::tie(failure.kind, failure.call, failure.other_call);
  };
  if (std::ranges::any_of(failures_, is_alike)) return;
  failures_.push_back(failure);
  unspread_.failures.push_back(failure);
}

void Relay::take(const DepartureNews& departure, Instant::duration delay) {
  if (departure.rank == me_) return;
  Peer& of = peer(departure.rank);
  of.gone_from = std::min(of.gone_from, Instant::clock::now() + delay);
  of.is_drained = of.is_drained || delay == Instant::duration();
  if (of.departure && of.departure->kind >= departure.kind) return;
  of.departure = unspread_.departures.emplace_back(departure);
  departed_.insert(departure.rank);
}

void Relay::take(const RankStatus& answer) {
  std::optional<RankStatus>& known = peer(answer.rank).answer;
  if (known && known->inquiry >= answer.inquiry) return;
  std::erase_if(unspread_.answers,
                [&](const RankStatus& each) { return each.rank == answer.rank; });
  known = unspread_.answers.emplace_back(answer);
  for (const HostCall& theirs : answer.calls) {
    const HostCall& own = calls_[sequence_of(theirs.call)];
    if (own.call != 0 && own.call == theirs.call && own.fingerprint != theirs.fingerprint) {
      group_state_.note_mismatch(own.call, 0);
    }
  }
}

void Relay::settle_departures(Instant read_at) {
  bool has_changed = false;
  for (const int rank : departed_) {
    Peer& of = peer(rank);
    if (of.is_gone) continue;
    if (!of.is_drained && of.gone_from > read_at) {
      inbox_.channel().set_alarm(inbox_.id(), of.gone_from);
      continue;
    }
    of.is_gone = has_changed = true;
    inbox_.channel().release(inbox_.id(), contact(rank).endpoint.process_id);
  }
  if (!has_changed) return;
  close_the_ring();
  group_state_.own_slot().bell.ring();
}

void Relay::close_the_ring() {
  const int size = group_state_.me().size;
  for (const int step : {1, size - 1}) {
    int rank = (me_ + step) % size;
    while (departed_.contains(rank)) rank = (rank + step) % size;
    if (goodbye_ || rank == me_ || !neighbours_.insert(rank).second) continue;
    post(rank, Topic::news, wire::encode(all_facts()));
  }
}

News Relay::all_facts() const {
  News news{.failures = failures_, .described = {}, .departures = {}, .answers = {}};
  for (const int rank : group_state_.everyone()) {
    const Peer& of = peer(rank);
    if (of.mismatched) news.described.push_back({rank, *of.mismatched});
    if (of.departure) news.departures.push_back(*of.departure);
  }
  return news;
}

void Relay::spread_soon() {
  if (unspread_.empty()) return;
  if (Instant::clock::now() >= spread_at_ + between_relays) return spread();
  inbox_.channel().set_alarm(inbox_.id(), spread_at_ + between_relays);
}

/// Whether the edge to `rank` is in one of the two binomial trees that reach all from `origin`, one
/// each way around the ring. No rank lies on both paths to another, so one may be stopped.
bool Relay::is_in_a_tree(int origin, int rank) const {
  const int size = group_state_.me().size;
  return std::ranges::any_of(std::array{1, -1}, [&](int way) {
    const auto own = static_cast<unsigned>(((way * (me_ - origin)) + size) % size);
    const auto theirs = static_cast<unsigned>(((way * (rank - origin)) + size) % size);
    return theirs != 0 && theirs - std::bit_floor(theirs) == own;
  });
}

void Relay::spread() {
  const News news = std::exchange(unspread_, {});
  if (goodbye_ || news.empty()) return;
  spread_at_ = Instant::clock::now();
  const bool is_first_mismatch =
      !news.described.empty() && !std::exchange(has_spread_mismatch_, true);
  for (const int rank : neighbours_) {
    // Every rank sends these at once, so they go to all neighbours only if the trees are broken.
    const auto is_due = [&](const auto& each) {
      return !departed_.empty() || is_in_a_tree(each.rank, rank);
    };
    News part{news.failures, {}, news.departures, {}};
    std::ranges::copy_if(news.described, std::back_inserter(part.described),
                         [&](const Described& each) { return is_first_mismatch || is_due(each); });
    if (inbox_.channel().unsent_bytes(contact(rank).endpoint.process_id) < most_backlog) {
      std::ranges::copy_if(news.answers, std::back_inserter(part.answers), is_due);
    }
    if (!part.empty()) post(rank, Topic::news, wire::encode(part));
  }
}

}  // namespace instep::detail
