#include "cluster/control.hpp"

#include "monitor/process_state.hpp"

namespace instep::detail {
namespace {

/// A rank may finish a call and go while its leader's last digest is still on another connection.
constexpr std::chrono::milliseconds departure_delay{100};

struct LeaderDigest {
  bool of_backend = false;
  CallDigest digest;
  Instant::rep age = 0;  ///< Clocks differ between hosts, but spans of time do not.

  static auto fields(auto& self) { return std::tie(self.of_backend, self.digest, self.age); }
};

struct Answer {
  Progress progress;
  Report report;

  static auto fields(auto& self) { return std::tie(self.progress, self.report); }
};

/// In the reply, `amount` is the counter's earlier value.
struct Addition {
  std::uint64_t request = 0;
  std::uint32_t counter = 0;
  std::int64_t amount = 0;

  static auto fields(auto& self) { return std::tie(self.request, self.counter, self.amount); }
};

template <class T, class Use>
bool with_decoded(std::string_view body, Use use) {
  auto value = wire::decode<T>(body);
  if (value) use(std::move(*value));
  return value.has_value();
}

}  // namespace

Control::Control(GroupState& group_state, std::map<int, Contact> contacts, const Settings& settings,
                 std::size_t piece_bytes)
    : group_state_(group_state), channel_(contacts, settings.host_timeout) {
  for (const auto& [rank, contact] : contacts) {
    peers_[rank].state.identity = contact.identity;
    links_.try_emplace(rank, rank, channel_, group_state.own_slot().bell, piece_bytes);
  }
  group_state.set_remote(*this);
  channel_.start(*this);
}

Control::~Control() { channel_.stop(); }

RemoteState Control::state(int rank) const {
  const std::scoped_lock lock(mutex_);
  return peers_.at(rank).state;
}

std::optional<std::string> Control::departure(int rank) const {
  const std::scoped_lock lock(mutex_);
  const Peer& peer = peers_.at(rank);
  const bool settled = std::chrono::steady_clock::now() - peer.departed_at > departure_delay;
  return settled ? peer.state.departure : std::nullopt;
}

void Control::inquire() {
  const std::scoped_lock lock(mutex_);
  for (auto& [rank, peer] : peers_) {
    // One at a time, so that a stopped process's socket never fills.
    if (!std::exchange(peer.awaits_answer, true)) channel_.send(rank, Topic::inquiry, {});
    peer.state.answered = false;
  }
}

void Control::announce(const Failure& failure) {
  channel_.send_to_all(Topic::failure, wire::encode(failure));
}

void Control::announce(const MismatchedCall& mismatched) {
  channel_.send_to_all(Topic::mismatched, wire::encode(mismatched));
}

void Control::say_goodbye(const std::string& how) { channel_.send_to_all(Topic::goodbye, how); }

void Control::attach(const std::shared_ptr<Network>& network) {
  for (auto& [rank, link] : links_) link.attach(network);
}

void Control::send_digest(int rank, Sequence sequence, const HostDigest& digest) {
  channel_.send(rank, Topic::digest,
                wire::encode(LeaderDigest{sequence == Sequence::backend, digest.digest,
                                          (Instant::clock::now() - digest.began).count()}));
}

std::optional<HostDigest> Control::take_digest(int rank, Sequence sequence) {
  const std::scoped_lock lock(mutex_);
  std::deque<HostDigest>& digests = peers_.at(rank).digests[index_of(sequence)];
  if (digests.empty()) return std::nullopt;
  const HostDigest digest = digests.front();
  digests.pop_front();
  return digest;
}

std::uint64_t Control::request_add(int owner, int counter, std::int64_t amount) {
  const std::scoped_lock lock(mutex_);
  channel_.send(owner, Topic::add,
                wire::encode(Addition{++requests_, static_cast<std::uint32_t>(counter), amount}));
  return requests_;
}

std::optional<std::int64_t> Control::take_sum(std::uint64_t request) {
  const std::scoped_lock lock(mutex_);
  const auto found = sums_.extract(request);
  return found ? std::optional(found.mapped()) : std::nullopt;
}

bool Control::on_message(int rank, Topic topic, std::string_view body) {
  const bool understood = handle(rank, topic, body);
  group_state_.own_slot().bell.ring();
  return understood;
}

bool Control::handle(int rank, Topic topic, std::string_view body) {
  Peer& peer = peers_.at(rank);
  switch (topic) {
    case Topic::packet:
      return link(rank).on_packet(body);
    case Topic::credit:
      return link(rank).on_credit(body);
    case Topic::digest:
      return with_decoded<LeaderDigest>(body, [&](const LeaderDigest& sent) {
        const std::scoped_lock lock(mutex_);
        peer.digests[index_of(sent.of_backend ? Sequence::backend : Sequence::own)].push_back(
            {sent.digest, Instant::clock::now() - Instant::duration(sent.age)});
      });
    case Topic::inquiry: {
      const Answer answer{
          group_state_.progress(group_state_.me().rank),
          read_board(group_state_.process_state().board().memory()).value_or(Report{})};
      channel_.send(rank, Topic::answer, wire::encode(answer));
      return true;
    }
    case Topic::answer:
      return with_decoded<Answer>(body, [&](Answer answer) {
        const std::scoped_lock lock(mutex_);
        peer.state.progress = answer.progress;
        peer.state.report = std::move(answer.report);
        peer.state.answered = true;
        peer.awaits_answer = false;
      });
    case Topic::failure:
      return with_decoded<Failure>(body,
                                   [&](const Failure& failure) { group_state_.adopt(failure); });
    case Topic::mismatched:
      return with_decoded<MismatchedCall>(body, [&](const MismatchedCall& mismatched) {
        const std::scoped_lock lock(mutex_);
        peer.state.mismatched = mismatched;
        group_state_.note_mismatch(mismatched.call, mismatched.crossed);
      });
    case Topic::add:
      return with_decoded<Addition>(body, [&](Addition addition) {
        // Relaxed: a counter hands out numbers, and guards no data.
        addition.amount =
            group_state_.own_slot().counters[addition.counter % counters_per_rank].fetch_add(
                addition.amount, std::memory_order_relaxed);
        channel_.send(rank, Topic::added, wire::encode(addition));
      });
    case Topic::added:
      return with_decoded<Addition>(body, [&](const Addition& addition) {
        const std::scoped_lock lock(mutex_);
        sums_[addition.request] = addition.amount;
      });
    default:
      return false;
  }
}

void Control::on_loss(int rank, const std::string& how) {
  const std::scoped_lock lock(mutex_);
  peers_.at(rank).state.departure = how;
  peers_.at(rank).departed_at = std::chrono::steady_clock::now();
}

}  // namespace instep::detail
