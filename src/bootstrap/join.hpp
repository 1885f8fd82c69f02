// The ways in which ranks become a group. Every wait here watches for death, Ctrl-C and a deadline.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "bootstrap/launcher.hpp"
#include "group/core.hpp"

namespace instep::detail {

/// A key-value store that all members reach. It is called on a thread that can be left behind.
class Store {
 public:
  Store() = default;
  Store(const Store&) = delete;
  Store& operator=(const Store&) = delete;
  virtual ~Store() = default;

  /// Both throw StoreError if the store is lost.
  virtual void set(const std::string& key, const std::string& value) = 0;
  /// Never waits for the key.
  virtual std::optional<std::string> get(const std::string& key) = 0;
};

class StoreError : public Error {
 public:
  explicit StoreError(const std::string& cause) : Error("lost the job's store: " + cause) {}
};

struct NetworkRequest {
  Position host;        ///< This leader's place among the leaders.
  std::string address;  ///< At which the other hosts reach this one.
};

struct JoinRequest {
  Position position;
  GroupOptions options = {};
  /// Bounds the waits of the set-up, in place of the group's own timeout.
  std::optional<Timeout> join_timeout = std::nullopt;

  /// A group that holds all the members, and each member's rank in it. Ranks without a parent
  /// count in the job.
  std::optional<Group> parent = std::nullopt;
  Ranks parent_ranks = {};

  /// A host that every rank can reach. The route to it picks this rank's network address.
  std::string store_host = {};

  // These two run on a thread that can be left behind.
  /// Local work that the group needs, such as compiling. It counts against nobody's deadline.
  std::function<void(bool spans_hosts)> prepare = nullptr;
  /// Makes a leader's end of a Network, without asking any other. The group keeps this function.
  std::function<std::shared_ptr<Network>(const NetworkRequest&)> open_network = nullptr;

  Settings settings = Settings::from_environment();
  std::shared_ptr<ProcessState> process_state = ProcessState::of_this_process();

  [[nodiscard]] bool is_whole_job() const { return parent_ranks.empty(); }
};

/// For ranks of one host that know a `name` which no other group of this user has.
Group join_by_name(const std::string& name, const JoinRequest& request);

/// For the ranks of one host that a launcher started; see read_launch().
Group join_by_launcher(const GroupOptions& options);

/// For ranks on any hosts. The store is not used after this returns.
Group join_by_store(const std::shared_ptr<Store>& store, const JoinRequest& request);

/// Waits until the launch's store has a name that resolves and, unless this rank is to serve it, an
/// open port. Then runs `connect`, on a thread that can be left behind.
void reach_store(const Launch& launch, Timeout timeout, std::function<void()> connect);

}  // namespace instep::detail
