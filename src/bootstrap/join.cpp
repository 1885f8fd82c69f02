#include "bootstrap/join.hpp"

#include <algorithm>
#include <numeric>

#include "bootstrap/host_rendezvous.hpp"
#include "bootstrap/store_rendezvous.hpp"
#include "cluster/cluster_engine.hpp"
#include "diagnosis/patience.hpp"
#include "diagnosis/words.hpp"
#include "os/tcp_socket.hpp"

namespace instep::detail {
namespace {

constexpr std::array sequences{Sequence::own, Sequence::backend};

std::vector<Ranks> hosts_of(const std::vector<PeerInfo>& infos) {
  std::vector<Ranks> hosts;
  for (int rank = 0; const PeerInfo& info : infos) {
    auto host = std::ranges::find(hosts, Extent::host, [&](const Ranks& ranks) {
      return info.distance_to(infos[static_cast<std::size_t>(ranks.front())]);
    });
    if (host == hosts.end()) host = hosts.emplace(host);
    host->push_back(rank++);
  }
  return hosts;
}

/// Subgroups that wait for each other differ only in their members.
std::string step_of(const JoinRequest& request) {
  return request.is_whole_job() ? "the set-up"
                                : "the set-up (with " + rank_list(request.parent_ranks) + ")";
}

class Joining {
 public:
  explicit Joining(const JoinRequest& request)
      : request_(request),
        kernels_(kernels::select(request.settings.kernels)),
        forming_(request, step_of(request)) {}

  Group by_name(const std::string& name) {
    Ranks everyone(static_cast<std::size_t>(request_.position.size));
    std::iota(everyone.begin(), everyone.end(), 0);
    const std::uint64_t id = hash_with(0, name);
    meet_on_host(id, id, everyone);
    return on_one_host();
  }

  Group by_store(const std::shared_ptr<Store>& store) {
    Peers peers = rendezvous_by_store(store, forming_);
    const std::vector<Ranks> hosts = hosts_of(peers.infos);
    const Ranks& here = *std::ranges::find_if(hosts, [&](const Ranks& ranks) {
      return std::ranges::count(ranks, request_.position.rank) > 0;
    });
    const auto info_of = [&](int rank) { return peers.infos[static_cast<std::size_t>(rank)]; };
    forming_.watch_only(here, peers.infos);
    meet_on_host(info_of(0).nonce, info_of(here.front()).nonce, here);
    if (hosts.size() == 1) {
      Group group = on_one_host();
      prepare(group, false);
      return group;
    }
    Group group = across_hosts(hosts, std::move(peers));
    group.barrier(options_with(join_timeout()));
    prepare(group, true);
    if (request_.open_network) {
      dynamic_cast<ClusterEngine&>(*Access::core(group).parts().engines.front()).try_network();
      group.barrier(options_with(join_timeout()));
    }
    return group;
  }

 private:
  [[nodiscard]] Timeout join_timeout() const { return forming_.terms().timeout; }

  static CallOptions options_with(Timeout timeout) {
    return CallOptions(std::source_location()).with_label("the set-up").with_timeout(timeout);
  }

  void meet_on_host(std::uint64_t id, std::uint64_t socket, const Ranks& ranks) {
    Host host =
        rendezvous_on_host(std::to_string(socket), ranks, forming_, request_.settings, forming_);
    arenas_ = std::move(host.arenas);
    ProcessState& process_state = *request_.process_state;
    const bool crowded = arenas_.front().header().crowded;
    if (request_.is_whole_job()) process_state.set_job(id, request_.position);
    if (request_.is_whole_job() || crowded) process_state.set_crowded(crowded);
    group_state_ = std::make_unique<GroupState>(process_state, request_.options.name,
                                                request_.position, id, std::move(host.local));
  }

  Group on_one_host() {
    return finish({group_state_->everyone()}, [&](Arena arena, Sequence sequence) {
      return std::make_unique<HostEngine>(group_state_->local(), std::move(arena), sequence,
                                          kernels_);
    });
  }

  Group across_hosts(const std::vector<Ranks>& hosts, Peers peers) {
    std::vector<Contact> contacts;
    contacts.reserve(peers.infos.size());
    for (const PeerInfo& info : peers.infos) {
      contacts.push_back({info.endpoint, info.nonce, info.identity});
    }
    OpenNetwork open_network;
    if (request_.open_network) {
      const Endpoint& own = contacts[static_cast<std::size_t>(request_.position.rank)].endpoint;
      open_network = [open = request_.open_network, address = own.address](int host, int count) {
        return open({{host, count}, address});
      };
    }
    const std::size_t chunk_bytes = peers.infos.front().network_chunk_bytes;
    const ClusterEngine::Parts parts{.group_state = *group_state_,
                                     .hosts = hosts,
                                     .control = std::make_shared<Control>(
                                         *group_state_, std::move(peers.inbox), std::move(contacts),
                                         request_.settings.host_timeout, chunk_bytes),
                                     .open_network = std::move(open_network),
                                     .kernels = kernels_,
                                     .chunk_bytes = chunk_bytes};
    return finish(hosts, [&](Arena arena, Sequence sequence) {
      return std::make_unique<ClusterEngine>(parts, std::move(arena), sequence);
    });
  }

  template <class MakeEngine>
  Group finish(std::vector<Ranks> hosts, MakeEngine make_engine) {
    PerSequence<std::unique_ptr<Engine>> engines;
    for (const Sequence sequence : sequences) {
      engines[index_of(sequence)] = make_engine(std::move(arenas_[index_of(sequence)]), sequence);
    }
    return Group(Core::create({.process_state = request_.process_state,
                               .settings = request_.settings,
                               .timeout = request_.options.timeout,
                               .hosts = std::move(hosts),
                               .group_state = std::move(group_state_),
                               .engines = std::move(engines)}));
  }

  /// Returns once every rank has prepared. One that fails ends the group.
  void prepare(Group& group, bool spans_hosts) const {
    Core& core = Access::core(group);
    const CallOptions options = options_with(no_timeout);
    const Detached work([prepare = request_.prepare, spans_hosts](const std::stop_token&) {
      if (prepare) prepare(spans_hosts);
    });
    core.await(work.bell(), [&] { return work.done(); }, options);
    try {
      if (work.error()) std::rethrow_exception(work.error());
    } catch (const std::exception& error) {
      core.abort(std::string("could not be set up: ") + error.what());
      throw;
    }
    group.barrier(options);
  }

  const JoinRequest& request_;
  const kernels::Kernels& kernels_;
  FormingGroup forming_;
  std::vector<Arena> arenas_;
  std::unique_ptr<GroupState> group_state_;
};

}  // namespace

Group join_by_name(const std::string& name, const JoinRequest& request) {
  return Joining(request).by_name(name);
}

Group join_by_store(const std::shared_ptr<Store>& store, const JoinRequest& request) {
  return Joining(request).by_store(store);
}

void reach_store(const Launch& launch, Timeout timeout, std::function<void()> connect) {
  const StoreAddress& store = launch.store.value();
  if (store.port <= 0 || store.port > 65535) {
    throw std::invalid_argument("MASTER_PORT is " + std::to_string(store.port) +
                                ", which is not a port");
  }
  const JoinRequest request{.position = launch.position, .join_timeout = timeout};
  FormingGroup forming(
      request, "the set-up (at the store " + store.host + ":" + std::to_string(store.port) + ")");
  const Detached work([store, connect = std::move(connect)](const std::stop_token& stop) {
    // A pod's name resolves only once it is up, so a name that does not is no error.
    constexpr int tries_before_warning = 20;
    for (int tries = 1; !os::address_of_name(store.host); ++tries) {
      if (tries == tries_before_warning) {
        warn("MASTER_ADDR is \"" + store.host + "\", which does not resolve yet; waiting for it");
      }
      if (!Detached::pause(stop, std::chrono::milliseconds(250))) return;
    }
    while (!store.served_here && !os::accepts_connections(store.host, store.port)) {
      if (!Detached::pause(stop, tuning::tick)) return;
    }
    connect();
  });
  forming.await(work, [] { return Ranks{0}; });
}

Group join_by_launcher(const GroupOptions& options) {
  const std::optional<Launch> launch = read_launch();
  if (!launch) {
    return join_by_name(std::to_string(os::random_number()),
                        {.position = {0, 1}, .options = options});
  }
  // Every rank makes its groups in the same order. Relaxed: it only counts.
  static std::atomic<int> made{0};
  const std::string name =
      launch->job + std::to_string(made.fetch_add(1, std::memory_order_relaxed));
  JoinRequest request{.position = launch->position, .options = options};
  if (!launch->spans_hosts) return join_by_name(name, request);
  request.join_timeout = std::min(options.timeout, patience::without_a_network);
  try {
    return join_by_name(name, request);
  } catch (const TimeoutError& error) {
    throw Error(
        "this job spans several hosts, which takes PyTorch and its store (MASTER_ADDR and "
        "MASTER_PORT); " +
            rank_list(error.ranks()) + " did not turn up on this one",
        error.ranks());
  }
}

}  // namespace instep::detail

namespace instep {

Group Group::from_environment(const GroupOptions& options) {
  return detail::join_by_launcher(options);
}

std::optional<Group> Group::subgroup(const std::vector<int>& ranks, const CallOptions& options) {
  std::string listed;
  for (const int member : ranks) {
    listed += (listed.empty() ? "" : ", ") + std::to_string(member);
    if (member < 0 || member >= size() || std::ranges::count(ranks, member) > 1) {
      throw std::invalid_argument("subgroup: ranks has " + std::to_string(member) +
                                  ", which is repeated or not a rank of this group");
    }
  }
  const detail::GroupState& group_state = core_->group_state();
  if (core_->parts().hosts.size() > 1) {
    throw std::invalid_argument("subgroup: a group that spans hosts is split through PyTorch");
  }
  barrier(options.with_label("subgroup(" + listed + ")"));
  const std::string name =
      std::to_string(group_state.id()) + "/" + std::to_string(core_->draw_serial());
  const auto me = std::ranges::find(ranks, rank());
  if (me == ranks.end()) return std::nullopt;
  return detail::join_by_name(
      name, {.position = {static_cast<int>(me - ranks.begin()), static_cast<int>(ranks.size())},
             .options = {.name = group_state.name() + "[" + listed + "]",
                         .timeout = core_->parts().timeout},
             .parent = *this,
             .parent_ranks = ranks,
             .settings = core_->parts().settings,
             .process_state = core_->parts().process_state});
}

}  // namespace instep
