// What the first ranks of all hosts do together, on behalf of their hosts.
#pragma once

#include "cluster/control.hpp"

namespace instep::detail {

/// Memory that the network may use. It outlives the group if a transfer is left behind.
struct NetworkBuffers {
  std::vector<std::byte> outbound;
  std::vector<std::byte> inbound;
};

class Leaders {
 public:
  Leaders(const GroupState& group_state, Sequence sequence, std::vector<Ranks> hosts,
          Control& control);

  void attach(const std::shared_ptr<Network>& network) { network_ = network; }

  [[nodiscard]] const std::vector<Ranks>& hosts() const { return hosts_; }
  [[nodiscard]] std::size_t host_of(int rank) const {
    return host_of_[static_cast<std::size_t>(rank)];
  }
  [[nodiscard]] std::size_t own_host() const { return host_of(group_state_.me().rank); }
  [[nodiscard]] bool includes_me() const { return group_state_.local().local_rank == 0; }
  [[nodiscard]] NetworkBuffers& buffers() const { return *buffers_; }

  /// Sends each other leader its entry of `digests`, and returns theirs. This host's entry stays.
  std::vector<HostDigest> exchange(std::vector<HostDigest> digests, Waiter& waiter);

  /// One entry for each host, within buffers(); this host's are ignored. Returns only when every
  /// leader has all its data, so that none can exit with some still on its way.
  void transfer(const std::vector<std::span<std::byte>>& sends,
                const std::vector<std::span<std::byte>>& receives, Waiter& waiter);

 private:
  bool has_finished();

  const GroupState& group_state_;
  Sequence sequence_;
  std::vector<Ranks> hosts_;
  std::vector<std::size_t> host_of_;
  Control& control_;
  std::shared_ptr<Network> network_;
  std::shared_ptr<NetworkBuffers> buffers_ = std::make_shared<NetworkBuffers>();
  std::mutex mutex_;
  bool finished_ = false;
  std::optional<NetworkError> error_;
  TransferThread transfers_;
};

/// Makes `buffer` at least `bytes` long, and returns that much of it.
inline std::span<std::byte> room_in(std::vector<std::byte>& buffer, std::size_t bytes) {
  if (buffer.size() < bytes) buffer.resize(bytes);
  return {buffer.data(), bytes};
}

}  // namespace instep::detail
