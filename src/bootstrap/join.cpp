#include "bootstrap/join.hpp"

#include <unistd.h>

#include <algorithm>
#include <numeric>

#include "bootstrap/connect.hpp"
#include "bootstrap/forming_group.hpp"
#include "bootstrap/launcher.hpp"
#include "bootstrap/rendezvous.hpp"
#include "call/wire.hpp"
#include "cluster/cluster_engine.hpp"
#include "diagnosis/words.hpp"
#include "host/host_engine.hpp"

namespace instep::detail {
namespace {

/// How long ranks that a launcher placed on several hosts look for each other on this one.
constexpr Timeout patience_without_network{5000};

/// What each rank first puts in the store.
struct PeerInfo {
  int version = protocol_version;  // Comes first in every version.
  std::string machine;
  std::string host;  // The machine and INSTEP_HOST.
  std::uint64_t nonce = 0;
  std::uint64_t pid_namespace = 0;
  int pid = 0;
  std::uint64_t network_chunk_bytes = 0;  // All use rank 0's.

  static auto fields(auto& self) {
    return std::tie(self.version, self.machine, self.host, self.nonce, self.pid_namespace, self.pid,
                    self.network_chunk_bytes);
  }
};

class Joining {
 public:
  explicit Joining(const JoinRequest& request)
      : request_(request),
        settings_(request.settings),
        kernels_(kernels::select(settings_.kernels)),
        forming_(request) {
    if (request.position.rank < 0 || request.position.rank >= request.position.size) {
      throw std::invalid_argument("rank " + std::to_string(request.position.rank) +
                                  " is not one of " + std::to_string(request.position.size));
    }
    if (request.options.timeout.count() < 0) throw std::invalid_argument("timeout is negative");
    request.process_state->note_thread();
    if (is_whole_job()) request.process_state->set_job(0, request.position);
  }

  Group by_name(const std::string& name) {
    Ranks everyone(static_cast<std::size_t>(request_.position.size));
    std::iota(everyone.begin(), everyone.end(), 0);
    const std::uint64_t id = hash_with(0, name);
    return on_one_host(meet_here(id, id, everyone));
  }

  Group by_store(Store& store) {
    const std::vector<PeerInfo> infos = exchange_infos(store);
    std::vector<Ranks> hosts;
    for (int rank = 0; const PeerInfo& info : infos) {
      auto host = std::ranges::find(hosts, info.host, [&](const Ranks& ranks) {
        return infos[static_cast<std::size_t>(ranks.front())].host;
      });
      if (host == hosts.end()) host = hosts.emplace(host);
      host->push_back(rank++);
    }
    const Ranks& here = *std::ranges::find_if(hosts, [&](const Ranks& ranks) {
      return std::ranges::count(ranks, request_.position.rank) > 0;
    });
    auto group_state =
        meet_here(infos.front().nonce, infos[static_cast<std::size_t>(here.front())].nonce, here);
    if (hosts.size() == 1) return on_one_host(std::move(group_state));

    const bool one_machine =
        std::ranges::count(infos, infos.front().machine, &PeerInfo::machine) == std::ssize(infos);
    std::string address = choose_address(settings_, request_.store_host, one_machine);
    const auto publish = [&](const std::string& listing) {
      return exchange(store, "listing", listing, [](int, const std::string&) {});
    };
    auto engine = std::make_unique<ClusterEngine>(
        *group_state, std::move(arena_.value()), hosts,
        connect_hosts(*group_state, settings_, address, publish, forming_), settings_, kernels_,
        infos.front().network_chunk_bytes);
    return finish(std::move(group_state), std::move(engine), std::move(hosts), std::move(address));
  }

 private:
  [[nodiscard]] bool is_whole_job() const { return request_.parent_ranks.empty(); }

  /// Publishes `value`, and returns every rank's. `seen` gets each as it comes.
  std::vector<std::string> exchange(Store& store, const std::string& topic,
                                    const std::string& value,
                                    FunctionRef<void(int, const std::string&)> seen) {
    const auto key = [&](int rank) { return topic + "/" + std::to_string(rank); };
    store.set(key(request_.position.rank), value);
    std::vector<std::string> values(static_cast<std::size_t>(request_.position.size));
    Ranks missing(values.size());
    std::iota(missing.begin(), missing.end(), 0);
    const auto all_here = [&] {
      std::erase_if(missing, [&](int rank) {
        const auto found = store.get(key(rank));
        if (found) seen(rank, values[static_cast<std::size_t>(rank)] = *found);
        return found.has_value();
      });
      return missing.empty();
    };
    os::Doorbell unrung;
    forming_.wait(unrung, all_here, [&] { return missing; });
    return values;
  }

  std::vector<PeerInfo> exchange_infos(Store& store) {
    const std::string machine = os::host_identity();
    const PeerInfo mine{
        .machine = machine,
        .host = machine + "/" + settings_.host,
        .nonce = os::random_number(),
        .pid_namespace = os::pid_namespace(),
        .pid = ::getpid(),
        .network_chunk_bytes = settings_.chunk_bytes != 0
                                   ? std::min(settings_.chunk_bytes, tuning::network_chunk)
                                   : tuning::network_chunk};
    std::vector<PeerInfo> infos(static_cast<std::size_t>(request_.position.size));
    exchange(store, "info", wire::encode(mine), [&](int rank, const std::string& bytes) {
      const auto info = wire::decode<PeerInfo>(bytes);
      const int version = wire::decode<int>(bytes).value_or(0);
      if (!info || version != protocol_version) other_version(rank, version).raise();
      if (info->host == mine.host && info->pid_namespace == mine.pid_namespace) {
        forming_.follow(rank, info->pid);
      }
      infos[static_cast<std::size_t>(rank)] = *info;
    });
    return infos;
  }

  std::unique_ptr<GroupState> meet_here(std::uint64_t id, std::uint64_t socket,
                                        const Ranks& ranks) {
    Host host = meet(std::to_string(socket), ranks, forming_, settings_, forming_);
    arena_.emplace(std::move(host.arena));
    ProcessState& process_state = *request_.process_state;
    if (is_whole_job()) process_state.set_job(id, request_.position);
    if (is_whole_job() || arena_->header().crowded) {
      process_state.set_crowded(arena_->header().crowded);
    }
    return std::make_unique<GroupState>(process_state, request_.options.name, request_.position, id,
                                        std::move(host.local));
  }

  Group on_one_host(std::unique_ptr<GroupState> group_state) {
    auto engine =
        std::make_unique<HostEngine>(group_state->local(), std::move(arena_.value()), kernels_);
    std::vector<Ranks> hosts{group_state->everyone()};
    return finish(std::move(group_state), std::move(engine), std::move(hosts), "");
  }

  Group finish(std::unique_ptr<GroupState> group_state, std::unique_ptr<Engine> engine,
               std::vector<Ranks> hosts, std::string address) {
    return Group(Core::create({.process_state = request_.process_state,
                               .settings = settings_,
                               .timeout = request_.options.timeout,
                               .hosts = std::move(hosts),
                               .address = std::move(address),
                               .group_state = std::move(group_state),
                               .engine = std::move(engine)}));
  }

  const JoinRequest& request_;
  const Settings& settings_;
  const kernels::Kernels& kernels_;
  FormingGroup forming_;
  std::optional<Arena> arena_;
};

}  // namespace

Group join_by_name(const std::string& name, const JoinRequest& request) {
  return Joining(request).by_name(name);
}

Group join_by_store(Store& store, const JoinRequest& request) {
  return Joining(request).by_store(store);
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
