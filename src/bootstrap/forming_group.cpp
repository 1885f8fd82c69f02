#include "bootstrap/forming_group.hpp"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "diagnosis/patience.hpp"
#include "diagnosis/words.hpp"
#include "os/tcp_socket.hpp"

namespace instep::detail {
namespace {

/// Most set-ups are over by then, and need no probes.
constexpr std::chrono::milliseconds before_probing{100};

PeerInfo info_for(const JoinRequest& request) {
  const std::size_t chunk_bytes = request.settings.chunk_bytes;
  return {.size = request.position.size,
          .nonce = os::random_number() | 1U,
          .machine = os::host_identity(),
          .host = request.settings.host,
          .pid_namespace = os::pid_namespace(),
          .pid = ::getpid(),
          .network_chunk_bytes = chunk_bytes != 0 ? std::min(chunk_bytes, tuning::network_chunk)
                                                  : tuning::network_chunk};
}

}  // namespace

FormingGroup::FormingGroup(const JoinRequest& request, std::string step)
    : Members(*request.process_state, request.options.name, request.position),
      Wait({.members = *this,
            .settings = request.settings,
            .timeout = request.join_timeout.value_or(request.options.timeout),
            .pace = Pace::poll}),
      request_(request),
      step_(std::move(step)),
      parent_(request.parent ? &Access::core(*request.parent).group_state() : nullptr),
      own_info_(info_for(request)) {
  if (me().rank < 0 || me().rank >= me().size) {
    throw std::invalid_argument("rank " + std::to_string(me().rank) + " is not one of " +
                                std::to_string(me().size));
  }
  if (request.options.timeout.count() < 0) throw std::invalid_argument("timeout is negative");
  own_info_.identity = {process_state().process(), job_rank_of(me().rank)};
  process_state().note_thread();
  if (request.is_whole_job()) process_state().set_job(0, me());
}

void FormingGroup::watch(int rank, const PeerInfo& info) {
  const auto known = watched_.find(rank);
  if (rank == me().rank || (known != watched_.end() && known->second.info.nonce == info.nonce &&
                            known->second.info.endpoint.port == info.endpoint.port)) {
    return;
  }
  Watched peer{.info = info};
  if (info.distance_to(own_info_) == Extent::host &&
      info.pid_namespace == own_info_.pid_namespace) {
    peer.process.emplace(info.pid, os::open_pidfd(info.pid));
  }
  watched_.insert_or_assign(rank, std::move(peer));
}

void FormingGroup::watch_only(const Ranks& ranks, const std::vector<PeerInfo>& infos) {
  std::erase_if(watched_,
                [&](const auto& each) { return std::ranges::count(ranks, each.first) == 0; });
  for (const int rank : ranks) watch(rank, infos.at(static_cast<std::size_t>(rank)));
}

void FormingGroup::wait(os::Doorbell& bell, Ready ready, FunctionRef<Ranks()> needed) {
  needed_ = needed;
  until(bell, ready);
}

void FormingGroup::await(const Detached& work, FunctionRef<Ranks()> needed) {
  wait(work.bell(), [&] { return work.done(); }, needed);
  if (!work.error()) return;
  // A store fails when the rank that serves it dies, and that is the better explanation.
  try {
    std::rethrow_exception(work.error());
  } catch (const StoreError&) {
    const auto deadline = Clock::now() + before_probing + (2 * patience::for_word);
    wait(work.bell(), [&] { return Clock::now() > deadline; }, needed);
    throw;
  }
}

std::uint64_t FormingGroup::id() const { return parent_ != nullptr ? parent_->id() : 0; }

Identity FormingGroup::identity(int rank) const {
  if (parent_ != nullptr) return parent_->identity(in_parent(rank));
  return {.process = rank == me().rank ? process_state().process() : 0,
          .job_rank = job_rank_of(rank)};
}

int FormingGroup::job_rank_of(int rank) const {
  if (parent_ != nullptr) return parent_->identity(in_parent(rank)).job_rank;
  return request_.is_whole_job() ? rank : in_parent(rank);
}

std::vector<PeerState> FormingGroup::states(const Ranks& ranks) {
  std::vector<PeerState> states(ranks.size());
  if (parent_ != nullptr) {
    Ranks theirs;
    for (const int rank : ranks) theirs.push_back(in_parent(rank));
    states = parent_->states(theirs);
  }
  for (auto state = states.begin(); const int rank : ranks) {
    state->rank = rank;
    (state++)->job_rank = job_rank_of(rank);
  }
  return states;
}

std::optional<std::string> FormingGroup::loss_of(Watched& peer) const {
  if (peer.process) {
    return peer.process->ended() ? std::optional(peer.process->how_it_ended()) : std::nullopt;
  }
  const Endpoint& endpoint = peer.info.endpoint;
  const auto watched_for = Clock::now() - peer.since;
  if (endpoint.port == 0 || (!peer.probe && watched_for < before_probing)) return std::nullopt;

  if (peer.probe) {
    peer.probe->advance();
    peer.probe->check();
    if (peer.probe->loss()) return unreachable_at(endpoint.address);
    std::string nothing;
    if (!peer.probe->is_open() || os::read_some(peer.probe->socket(), nothing, 1)) {
      return std::nullopt;
    }
    // A port drops its oldest silent callers, so only a second closing in a row is a loss.
    if (std::exchange(peer.reconnected, true) && watched_for < std::chrono::seconds(1)) {
      return unreachable_at(endpoint.address);
    }
  }
  peer.probe = std::make_unique<Connection>(endpoint, request_.settings.host_timeout);
  peer.since = Clock::now();
  return std::nullopt;
}

std::vector<Departure> FormingGroup::departures() {
  needed_.value()();  // It may name further ranks to watch.
  std::vector<Departure> gone;
  for (int rank = 0; rank < me().size; ++rank) {
    std::optional<std::string> how;
    if (parent_ != nullptr) {
      for (const Departure& each : parent_->departures({in_parent(rank)})) how = each.how;
    }
    if (const auto peer = watched_.find(rank); !how && peer != watched_.end()) {
      if (!peer->second.loss) peer->second.loss = loss_of(peer->second);
      how = peer->second.loss;
    }
    if (how && rank != me().rank) gone.push_back({rank, identity(rank).job_rank, *how});
  }
  return gone;
}

std::optional<Failure> FormingGroup::obstacle() {
  if (parent_ != nullptr && parent_->messages_have_failed() &&
      parent_->cause().kind == Failure::Kind::deadlock) {
    return parent_->cause();
  }
  const std::vector<Departure> gone = departures();
  if (gone.empty()) {
    first_loss_.reset();
    return std::nullopt;
  }
  if (!first_loss_) first_loss_ = Clock::now();
  // A rank that gives up tells why before it goes.
  if (Clock::now() - *first_loss_ < patience::for_word) return std::nullopt;
  return explain_loss(waiting(), gone);
}

}  // namespace instep::detail
