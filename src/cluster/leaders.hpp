// What the first ranks of all hosts do together, on behalf of their hosts.
#pragma once

#include "cluster/control.hpp"
#include "cluster/network_pool.hpp"

namespace instep::detail {

/// Makes this leader's end of a network, given its host's number and the count of hosts. It runs on
/// a thread that can be left behind.
using OpenNetwork = std::function<std::shared_ptr<Network>(int host, int hosts)>;

/// Some hosts' part in a call, and when their first rank made it, by this host's clock.
struct HostDigest {
  CallDigest digest;
  Instant began = {};
};

/// Only a leader makes the calls that take a waiter, between begin() and end().
class Leaders {
 public:
  /// Joins the values of two neighbouring runs of hosts, in their order.
  using Merge = FunctionRef<std::string(std::string, std::string)>;

  Leaders(GroupState& group_state, Sequence sequence, std::vector<Ranks> hosts, Control& control,
          OpenNetwork open_network);
  Leaders(const Leaders&) = delete;
  Leaders& operator=(const Leaders&) = delete;
  ~Leaders();

  [[nodiscard]] const std::vector<Ranks>& hosts() const { return hosts_; }
  [[nodiscard]] std::size_t host_of(int rank) const {
    return host_of_[static_cast<std::size_t>(rank)];
  }
  [[nodiscard]] std::size_t own_host() const { return host_of(group_state_.me().rank); }
  [[nodiscard]] bool includes_me() const { return group_state_.local().local_rank == 0; }

  /// Returns the digest of all hosts, or throws Disagreement.
  HostDigest begin(const HostDigest& own, bool has_data, Waiter& waiter);
  /// After the call's last transfer: returns when every leader has all its data. Until then no rank
  /// may finish, or it could exit with some still on its way.
  void confirm(Waiter& waiter);
  /// Also after an error. From here on the network touches no memory of a user's.
  void end();

  /// Gives every leader the merge of all, with the same bits, in log2(hosts) hops or two more.
  std::string combine(std::string own, Merge merge, Waiter& waiter);

  /// This call's. Making one is collective, so all leaders ask first at the same place in the call.
  GlooGroup& gloo_group(Waiter& waiter);
  void await(std::size_t chunk, Waiter& waiter);

 private:
  enum class Side : std::uint8_t { before, after, all };

  /// `pack` gives this leader's value so far, and `take` gets that of the hosts on a side of it.
  void recursive_doubling(FunctionRef<std::string()> pack,
                          FunctionRef<void(std::string, Side)> take, Waiter& waiter);
  std::string receive(std::size_t host, Waiter& waiter);
  std::unique_ptr<GlooGroup> new_gloo_group(Waiter& waiter);

  GroupState& group_state_;
  Sequence sequence_;
  std::vector<Ranks> hosts_;
  std::vector<std::size_t> host_of_;
  Control& control_;
  OpenNetwork open_network_;
  std::uint64_t processes_ = 0;  // A hash of the leaders'.
  std::shared_ptr<NetworkPool> pool_;

  CallNumber call_ = 0;
  std::unique_ptr<GlooGroup> gloo_group_;
  std::uint64_t last_gloo_group_ = 0;
  bool all_have_gloo_group_ = false;
  bool uses_gloo_group_ = false;
  bool is_confirmed_ = false;
};

}  // namespace instep::detail
