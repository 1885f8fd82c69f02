#include "bootstrap/join.hpp"

#include <algorithm>
#include <numeric>

#include "bootstrap/connect.hpp"
#include "bootstrap/host_rendezvous.hpp"
#include "bootstrap/store_rendezvous.hpp"
#include "cluster/cluster_engine.hpp"
#include "diagnosis/words.hpp"
#include "os/tcp_socket.hpp"

namespace instep::detail {
namespace {

/// How long ranks that a launcher placed on several hosts look for each other on this one.
constexpr Timeout patience_without_network{5000};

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
    meet_on_host(info_of(0).nonce, info_of(here.front()).nonce, here);
    if (hosts.size() == 1) {
      Group group = on_one_host();
      prepare(group, false);
      return group;
    }

    // Others watch this rank's port until they are in the group, so it stays open till then.
    std::optional<Connector> connector(std::in_place, *group_state_, peers.infos,
                                       std::move(peers.listener));
    const std::size_t chunk_bytes = info_of(0).network_chunk_bytes;
    Group group = across_hosts(hosts, connector->connect(forming_), chunk_bytes);
    group.barrier(options_with(patience()));
    connector.reset();
    prepare(group, true);
    const NetworkRequest network{.group = Access::handle_of(group),
                                 .name = std::to_string(info_of(0).nonce),
                                 .address = info_of(request_.position.rank).endpoint.address};
    run_on_all(group, patience(), [connect = request_.connect_network, network] {
      if (connect) connect(network);
    });
    return group;
  }

 private:
  [[nodiscard]] Timeout patience() const { return forming_.terms().timeout; }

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

  Group across_hosts(const std::vector<Ranks>& hosts, std::map<int, Contact> contacts,
                     std::size_t chunk_bytes) {
    const auto control = std::make_shared<Control>(*group_state_, std::move(contacts),
                                                   request_.settings, chunk_bytes);
    return finish(hosts, [&](Arena arena, Sequence sequence) {
      return std::make_unique<ClusterEngine>(*group_state_, std::move(arena), sequence, hosts,
                                             control, kernels_, chunk_bytes);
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

  void prepare(Group& group, bool spans_hosts) {
    run_on_all(group, no_timeout, [prepare = request_.prepare, spans_hosts] {
      if (prepare) prepare(spans_hosts);
    });
  }

  /// Returns once every rank has run `step`. One that fails ends the group.
  static void run_on_all(Group& group, Timeout timeout, std::function<void()> step) {
    Core& core = Access::core(group);
    const CallOptions options = options_with(timeout);
    const Detached work([step = std::move(step)](const std::stop_token&) { step(); });
    core.await(work.bell(), [&] { return work.done(); }, options);
    try {
      if (work.error()) std::rethrow_exception(work.error());
    } catch (const std::exception& error) {
      // Connecting fails when a peer dies, and that is the better explanation.
      const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(500);
      core.await(
          work.bell(),
          [&] { return group.size() == 1 || std::chrono::steady_clock::now() > deadline; },
          options);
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
  const JoinRequest request{.position = launch.position, .patience = timeout};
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
  request.patience = std::min(options.timeout, patience_without_network);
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
