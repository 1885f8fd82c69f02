#include "bootstrap/store_rendezvous.hpp"

#include <unistd.h>

#include <mutex>

#include "bootstrap/address.hpp"
#include "call/tuning.hpp"
#include "call/wire.hpp"
#include "diagnosis/absence.hpp"
#include "monitor/detached.hpp"
#include "monitor/process_state.hpp"

namespace instep::detail {
namespace {

constexpr int ranks_that_look_each_tick = 64;

struct Session {
  PeerInfo leader;
  std::vector<std::uint64_t> nonces;  ///< By rank, as rank 0 last read them.
  Ranks missing;
  std::string remote_address;   ///< Of a rank on another machine than rank 0's.
  std::vector<PeerInfo> infos;  ///< Empty until none is missing.

  static auto fields(auto& self) {
    return std::tie(self.leader, self.nonces, self.missing, self.remote_address, self.infos);
  }
};

/// Ranks that make one subgroup with different lists of members never read each other's keys. The
/// whole job's keys are where version 1 of the protocol looks, so that the two refuse each other.
std::string prefix_for(const Ranks& members) {
  std::uint64_t hash = 0;
  for (const int member : members) hash = hash_with(hash, static_cast<std::uint64_t>(member));
  return "instep/" + std::to_string(hash) + "/1/";
}

/// What the store's thread tells the thread that waits, and the reverse.
struct Findings {
  std::mutex mutex;
  Ranks missing{0};
  Instant asks_since = Instant::clock::now();  ///< The maximum between two looks at the store.
  std::map<int, PeerInfo> to_watch;
  std::optional<Failure> failure;
  Peers peers;
};

/// One rank's side. It runs on a thread of its own, since a store's calls cannot be interrupted.
class Protocol {
 public:
  Protocol(std::shared_ptr<Store> store, const FormingGroup& forming,
           std::shared_ptr<Findings> findings)
      : store_(std::move(store)),
        findings_(std::move(findings)),
        prefix_(prefix_for(forming.request().parent_ranks)),
        settings_(forming.request().settings),
        store_host_(forming.request().store_host),
        me_(forming.me()),
        mine_(forming.own_info()) {}

  void run(const std::stop_token& stop) {
    auto changed = std::chrono::steady_clock::now();
    if (me_.rank != 0) publish();
    while (!(me_.rank == 0 ? lead() : follow())) {
      const auto now = std::chrono::steady_clock::now();
      if (std::exchange(has_news_, false)) changed = now;
      const std::chrono::nanoseconds time = std::chrono::microseconds(200) + ((now - changed) / 4);
      note_asking(Instant::max());
      if (!Detached::pause(stop, std::min(time, longest_pause()))) return;
      note_asking(Instant::clock::now());
    }
    // So that a later job on this store does not take this process's end for a rank's.
    if (me_.rank != 0) store_->set(key_of(me_.rank), "");
    const std::scoped_lock lock(findings_->mutex);
    findings_->peers = {std::move(session_.infos), std::move(inbox_)};
  }

  /// Tells the ranks that are waiting.
  void give_up(Failure failure) {
    mine_.failure = std::move(failure);
    publish();
  }

 private:
  void note_asking(Instant since) {
    const std::scoped_lock lock(findings_->mutex);
    findings_->asks_since = since;
  }

  /// It grows with the group, so that the store gets no more looks a second from a large one.
  [[nodiscard]] std::chrono::nanoseconds longest_pause() const {
    return tuning::tick * std::max(1, me_.size / ranks_that_look_each_tick);
  }

  [[nodiscard]] std::string key_of(int rank) const {
    return prefix_ + (rank == 0 ? "session" : "card/" + std::to_string(rank));
  }

  void publish() {
    if (me_.rank == 0) session_.leader = mine_;
    std::string value = me_.rank == 0 ? wire::encode(session_) : wire::encode(mine_);
    if (value == published_) return;
    store_->set(key_of(me_.rank), published_ = std::move(value));
    has_news_ = true;
  }

  template <class Record>
  std::optional<Record> read(int rank) {
    const std::string bytes = store_->get(key_of(rank)).value_or("");
    const int version = wire::decode<int>(bytes).value_or(protocol_version);
    if (version != protocol_version) explain_other_version(rank, version).raise();
    return wire::decode<Record>(bytes);
  }

  void listen_for(Extent extent) {
    if (extent <= mine_.extent) return;
    mine_.extent = extent;
    const std::string address =
        choose_address(settings_, extent, {store_host_, session_.remote_address});
    if (!inbox_) {
      inbox_ = std::make_shared<Inbox>(Channel::of(mine_.identity.process, settings_.host_timeout),
                                       mine_.nonce, me_.size);
    }
    mine_.endpoint = inbox_->channel().listen_on(address);
  }

  /// Only a launcher that restarts its ranks leaves the keys of dead processes behind as a rule.
  void watch(int rank, PeerInfo info, bool is_current) {
    if (!is_current) info.endpoint = {};
    if (!is_current && (settings_.restartable || info.has_given_up())) return;
    const std::scoped_lock lock(findings_->mutex);
    findings_->to_watch[rank] = std::move(info);
  }

  void report_missing() {
    const std::scoped_lock lock(findings_->mutex);
    findings_->missing = session_.missing;
    std::erase(findings_->missing, me_.rank);
    if (findings_->missing.empty() && me_.rank != 0) findings_->missing = {0};
  }

  bool lead() {
    std::vector<PeerInfo> infos(static_cast<std::size_t>(me_.size));
    session_.nonces.assign(infos.size(), 0);
    // A rank that has confirmed changes its key only to give up, or to listen on a wider network.
    if (Instant::clock::now() - reread_at_ > 2 * longest_pause()) {
      reread_at_ = Instant::clock::now();
      confirmed_.clear();
    }
    for (int rank = 1; rank < me_.size; ++rank) {
      const bool is_known = confirmed_.contains(rank) && confirmed_[rank].extent >= mine_.extent;
      const auto info = is_known ? confirmed_[rank] : read<PeerInfo>(rank);
      if (!info) continue;
      session_.nonces[static_cast<std::size_t>(rank)] = info->nonce;
      watch(rank, *info, info->session == mine_.nonce);
      if (info->session != mine_.nonce) continue;
      if (info->has_given_up()) info->failure.raise();
      if (info->size != me_.size) explain_other_size(rank, info->size, me_).raise();
      if (session_.remote_address.empty() && info->distance_to(mine_) == Extent::network) {
        session_.remote_address = info->endpoint.address;
      }
      listen_for(info->extent);
      infos[static_cast<std::size_t>(rank)] = confirmed_[rank] = *info;
    }
    session_.missing.clear();
    for (int rank = 1; rank < me_.size; ++rank) {
      const PeerInfo& info = infos[static_cast<std::size_t>(rank)];
      if (info.session == 0 || info.extent < mine_.extent) session_.missing.push_back(rank);
    }
    infos.front() = mine_;
    if (session_.missing.empty()) session_.infos = std::move(infos);
    publish();
    report_missing();
    return session_.missing.empty();
  }

  bool follow() {
    auto session = read<Session>(0);
    if (!session) return false;
    const auto rank = static_cast<std::size_t>(me_.rank);
    const bool is_current = rank < session->nonces.size() && session->nonces[rank] == mine_.nonce;
    if (is_current || session->infos.empty()) watch(0, session->leader, is_current);
    if (!is_current) return false;
    session_ = std::move(*session);
    if (session_.leader.has_given_up()) session_.leader.failure.raise();
    if (!session_.infos.empty()) return true;
    mine_.session = session_.leader.nonce;
    listen_for(std::max(session_.leader.extent, mine_.distance_to(session_.leader)));
    publish();
    report_missing();
    return false;
  }

  std::shared_ptr<Store> store_;
  std::shared_ptr<Findings> findings_;
  std::string prefix_;
  Settings settings_;
  std::string store_host_;
  Position me_;
  PeerInfo mine_;
  Session session_;
  std::string published_;
  bool has_news_ = false;
  std::map<int, PeerInfo> confirmed_;
  Instant reread_at_ = Instant::clock::now();
  std::shared_ptr<Inbox> inbox_;
};

void run_protocol(Protocol& protocol, Findings& findings, int rank, const std::stop_token& stop) {
  try {
    protocol.run(stop);
  } catch (const StoreError&) {
    throw;
  } catch (const Error& error) {
    protocol.give_up(Failure::of(error));
    throw;
  } catch (const std::exception& error) {
    protocol.give_up(explain_giving_up(rank, error.what()));
    throw;
  }
  std::unique_lock lock(findings.mutex);
  const std::optional<Failure> failure = findings.failure;
  lock.unlock();
  if (failure) protocol.give_up(*failure);
}

}  // namespace

Peers rendezvous_by_store(const std::shared_ptr<Store>& store, FormingGroup& forming) {
  const auto findings = std::make_shared<Findings>();
  const Detached thread([protocol = std::make_shared<Protocol>(store, forming, findings), findings,
                         rank = forming.me().rank](const std::stop_token& stop) {
    run_protocol(*protocol, *findings, rank, stop);
  });
  // While the store is slow to answer, those who seem missing may be there: that is no deadlock.
  const auto set_lagging = [&](bool is_lagging) {
    forming.request().process_state->set_lagging(ProcessState::Lag::store, is_lagging);
  };
  const auto look = [&] {
    const std::scoped_lock lock(findings->mutex);
    set_lagging(findings->asks_since < Instant::clock::now() - tuning::least_lag);
    for (const auto& [rank, info] : std::exchange(findings->to_watch, {}))
      forming.watch(rank, info);
    return findings->missing;
  };
  try {
    forming.await(thread, look);
  } catch (const std::exception&) {
    set_lagging(false);
    const std::scoped_lock lock(findings->mutex);
    findings->failure = forming.failure();
    throw;
  }
  set_lagging(false);
  return std::move(findings->peers);
}

}  // namespace instep::detail
