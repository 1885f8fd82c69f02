#include "bootstrap/host_rendezvous.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "call/wire.hpp"
#include "diagnosis/absence.hpp"
#include "diagnosis/words.hpp"
#include "instep/errors.hpp"
#include "monitor/process_state.hpp"
#include "os/cgroup.hpp"
#include "os/local_socket.hpp"

namespace instep::detail {
namespace {

/// Travels with the rank's board, its liveness descriptor and its heap.
struct Hello {
  int version = protocol_version;  // These two come first in every version.
  int rank = 0;
  int size = 0;
  int pid = 0;
  std::uint64_t pid_namespace = 0;
  Identity identity;
  std::string host;
  std::string cpus;
  std::string cgroup;
  int cpu_limit = 0;
  bool crowded = false;

  static auto fields(auto& self) {
    return std::tie(self.version, self.rank, self.size, self.pid, self.pid_namespace, self.identity,
                    self.host, self.cpus, self.cgroup, self.cpu_limit, self.crowded);
  }
};

struct Peer {
  Hello hello;
  std::vector<os::Fd> fds;
  os::Fd socket;
};

/// The leader's packets: the shared memory, then each rank's descriptors. One with none is a
/// refusal.
struct Answer {
  int pid = 0;
  std::uint64_t pid_namespace = 0;
  Failure refusal;

  static auto fields(auto& self) { return std::tie(self.pid, self.pid_namespace, self.refusal); }
};

std::vector<int> numbers_of(const std::vector<os::Fd>& fds) {
  std::vector<int> numbers;
  numbers.reserve(fds.size());
  for (const os::Fd& fd : fds) numbers.push_back(fd.get());
  return numbers;
}

LocalPeer local_peer_from(int pid, std::uint64_t pid_namespace, std::vector<os::Fd> fds) {
  return {.board = os::Mapping(fds.at(0), os::Mapping::Mode::read),
          .process = os::ProcessHandle(pid_namespace == os::pid_namespace() ? pid : 0,
                                       std::move(fds.at(1))),
          .heap = os::held_once(std::move(fds.at(2)))};
}

bool is_crowded(const std::map<int, Peer>& peers, bool is_whole_job) {
  cpu_set_t all{};  // A launcher may bind each rank to a core of its own.
  bool crowded = false;
  std::map<std::string, long> quotas;  // Ranks in one control group share its quota.
  for (const auto& [rank, peer] : peers) {
    cpu_set_t cpus{};
    peer.hello.cpus.copy(reinterpret_cast<char*>(&cpus), sizeof cpus);
    CPU_OR(&all, &all, &cpus);
    quotas[peer.hello.cgroup] = peer.hello.cpu_limit;
    crowded = crowded || (peer.hello.crowded && !is_whole_job);
  }
  long quota = 0;
  for (const auto& [cgroup, cpus] : quotas) quota += cpus;
  return crowded || std::ssize(peers) > std::min<long>(CPU_COUNT(&all), quota);
}

class Rendezvous {
 public:
  Rendezvous(const std::string& name, const Ranks& ranks, Members& members,
             const Settings& settings, Waiter& waiter)
      : name_("instep/" + std::to_string(::geteuid()) + "/" + name),
        ranks_(ranks),
        members_(members),
        settings_(settings),
        waiter_(waiter) {}

  Host lead() {
    peers_.emplace(ranks_.front(), myself());
    try {
      accept_peers();
    } catch (const Error& error) {
      refuse_all(Failure::of(error));
      throw;
    }
    std::vector<os::Fd> files;
    files.push_back(SharedStatus::create(local_size()));
    for (int sequence = 0; sequence < 2; ++sequence) files.push_back(Arena::create(local_size()));
    Host host = host_in(files);
    const Arena::Header header{settings_.chunk_bytes, is_crowded(peers_, members_.id() == 0)};
    for (const Arena& arena : host.arenas) arena.header() = header;
    for (int local_rank = 0; const auto& [rank, peer] : peers_) {
      host.local.status.slot(local_rank++).identity = peer.hello.identity;
    }
    for (const auto& [rank, peer] : peers_) {
      if (!peer.socket) continue;
      send(peer.socket, rank, wire::encode(Answer{}), numbers_of(files));
      for (const auto& [ignored, other] : peers_) {
        send(
            peer.socket, rank,
            wire::encode(Answer{
                .pid = other.hello.pid, .pid_namespace = other.hello.pid_namespace, .refusal = {}}),
            numbers_of(other.fds));
      }
    }
    for (auto& [rank, peer] : peers_) {
      host.local.peers.push_back(
          local_peer_from(peer.hello.pid, peer.hello.pid_namespace, std::move(peer.fds)));
    }
    return host;
  }

  Host follow() {
    const int leader = ranks_.front();
    os::Fd socket;
    await(leader, [&] { return socket || (socket = os::connect_locally(name_)); });
    const Peer me = myself();
    send(socket, leader, wire::encode(me.hello), numbers_of(me.fds));
    Host host = host_in(next_answer(socket).second);
    while (host.local.peers.size() < ranks_.size()) {
      auto [answer, fds] = next_answer(socket);
      host.local.peers.push_back(local_peer_from(answer.pid, answer.pid_namespace, std::move(fds)));
    }
    return host;
  }

 private:
  [[nodiscard]] Peer myself() const {
    const cpu_set_t cpus = os::allowed_cpus();
    ProcessState& process_state = members_.process_state();
    Peer me;
    me.hello = {.rank = members_.me().rank,
                .size = members_.me().size,
                .pid = ::getpid(),
                .pid_namespace = os::pid_namespace(),
                .identity = members_.identity(members_.me().rank),
                .host = settings_.host,
                .cpus = std::string(reinterpret_cast<const char*>(&cpus), sizeof cpus),
                .cgroup = os::read_file("/proc/self/cgroup").value_or(""),
                .cpu_limit = os::cgroup_cpu_limit(),
                .crowded = process_state.crowded()};
    me.fds.push_back(process_state.board().file().duplicate());
    me.fds.push_back(os::own_liveness());
    me.fds.push_back(process_state.heap().file().duplicate());
    return me;
  }

  [[nodiscard]] int local_size() const { return static_cast<int>(ranks_.size()); }

  [[nodiscard]] Host host_in(const std::vector<os::Fd>& files) const {
    const auto local_rank = std::ranges::find(ranks_, members_.me().rank) - ranks_.begin();
    Host host{.local = {.ranks = ranks_,
                        .local_rank = static_cast<int>(local_rank),
                        .status = SharedStatus(files.at(0), local_size()),
                        .peers = {}},
              .arenas = {}};
    for (const os::Fd& file : std::span(files).subspan(1))
      host.arenas.emplace_back(file, local_size());
    return host;
  }

  void await(int rank, Ready ready) {
    waiter_.wait(bell_, ready, [&] { return Ranks{rank}; });
  }

  void send(const os::Fd& socket, int rank, const std::string& bytes, const std::vector<int>& fds) {
    await(rank, [&] { return os::send_packet(socket, bytes, fds); });
  }

  [[nodiscard]] Failure gone(int rank) const {
    return {.kind = Failure::Kind::peer_lost,
            .message = "lost " + rank_list({rank}) + " while " + quoted_group(members_.name()) +
                       " was being set up",
            .ranks = {rank}};
  }

  std::pair<Answer, std::vector<os::Fd>> next_answer(const os::Fd& socket) {
    os::Packet packet;
    await(ranks_.front(), [&] {
      auto received = os::receive_packet(socket);
      if (received) packet = std::move(*received);
      return received.has_value();
    });
    const auto answer = wire::decode<Answer>(packet.bytes);
    if (!answer) gone(ranks_.front()).raise();
    if (packet.fds.empty()) answer->refusal.raise();
    return {*answer, std::move(packet.fds)};
  }

  void accept_peers() {
    if (ranks_.size() == 1) return;
    const os::Fd listener = os::listen_locally(name_);
    if (!listener) {
      throw Error(
          "another job of this user is starting under the same name; give each job its "
          "own MASTER_PORT");
    }
    const auto missing = [&] {
      Ranks ranks = ranks_;
      std::erase_if(ranks, [&](int rank) { return peers_.contains(rank); });
      return ranks;
    };
    const auto all_here = [&] {
      while (os::Fd socket = os::accept_locally(listener))
        unidentified_.push_back(std::move(socket));
      for (os::Fd& socket : unidentified_) greet(socket);
      std::erase_if(unidentified_, [](const os::Fd& socket) { return !socket; });
      for (const auto& [rank, peer] : peers_) {
        if (peer.socket && peer.socket.readable()) gone(rank).raise();
      }
      return peers_.size() == ranks_.size();
    };
    waiter_.wait(bell_, all_here, missing);
  }

  /// Admits a caller that has said hello, and drops one that says anything else.
  void greet(os::Fd& socket) {
    auto packet = os::receive_packet(socket);
    if (!packet) return;
    const auto hello = wire::decode<Hello>(packet->bytes);
    if (!hello || packet->fds.empty()) {
      socket = os::Fd();
      return;
    }
    if (const auto objection = objection_to(*hello)) objection->raise();
    peers_.emplace(hello->rank, Peer{*hello, std::move(packet->fds), std::move(socket)});
  }

  [[nodiscard]] std::optional<Failure> objection_to(const Hello& hello) const {
    if (hello.version != protocol_version) return explain_other_version(hello.rank, hello.version);
    if (hello.size != members_.me().size)
      return explain_other_size(hello.rank, hello.size, members_.me());
    std::string reason;
    if (peers_.contains(hello.rank) || std::ranges::count(ranks_, hello.rank) == 0) {
      reason = " joined twice; do two jobs have the same MASTER_PORT?";
    } else if (hello.host != settings_.host) {
      reason = " has another INSTEP_HOST, but without PyTorch a job has one host";
    } else {
      return std::nullopt;
    }
    return Failure{.kind = Failure::Kind::mismatch,
                   .message = rank_list({hello.rank}) + reason,
                   .ranks = {hello.rank}};
  }

  void refuse_all(const Failure& failure) {
    const std::string bytes = wire::encode(Answer{.refusal = failure});
    for (const os::Fd& socket : unidentified_) {
      if (socket) os::send_packet(socket, bytes);
    }
    for (const auto& [rank, peer] : peers_) {
      if (peer.socket) os::send_packet(peer.socket, bytes);
    }
  }

  std::string name_;
  const Ranks& ranks_;
  Members& members_;
  const Settings& settings_;
  Waiter& waiter_;
  os::Doorbell bell_;
  std::vector<os::Fd> unidentified_;
  std::map<int, Peer> peers_;
};

}  // namespace

Host rendezvous_on_host(const std::string& name, const Ranks& ranks, Members& members,
                        const Settings& settings, Waiter& waiter) {
  Rendezvous rendezvous(name, ranks, members, settings, waiter);
  return members.me().rank == ranks.front() ? rendezvous.lead() : rendezvous.follow();
}

}  // namespace instep::detail
