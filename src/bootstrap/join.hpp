// The ways in which ranks become a group.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "group/core.hpp"

namespace instep::detail {

struct JoinRequest {
  Position position;
  GroupOptions options = {};
  /// Bounds the waits of the set-up, in place of the group's own timeout.
  std::optional<Timeout> patience = std::nullopt;
  /// A group that holds all the members, and each member's rank in it. Ranks without a parent
  /// count in the job.
  std::optional<Group> parent = std::nullopt;
  Ranks parent_ranks = {};
  /// A host that every rank can reach. The route to it picks this rank's network address.
  std::string store_host = {};
  Settings settings = Settings::from_environment();
  std::shared_ptr<ProcessState> process_state = ProcessState::of_this_process();
};

/// A key-value store that all members reach, with keys of this one meeting.
class Store {
 public:
  virtual void set(const std::string& key, const std::string& value) = 0;
  /// Never waits for the key.
  virtual std::optional<std::string> get(const std::string& key) = 0;

 protected:
  ~Store() = default;
};

/// For ranks of one host that know a `name` which no other group of this user has.
Group join_by_name(const std::string& name, const JoinRequest& request);

/// For the ranks of one host that a launcher started; see read_launch().
Group join_by_launcher(const GroupOptions& options);

/// For ranks on any hosts. The store is not used after this returns.
Group join_by_store(Store& store, const JoinRequest& request);

}  // namespace instep::detail
