// The guarded job of this process: its groups, and their backends.
#pragma once

#include "../backend.hpp"
#include "trackers.hpp"

namespace instep::adapter {

/// Calls that a device's backend launches as one.
struct Batch {
  std::shared_ptr<DeviceTracker> tracker;
  c10::SmallVector<detail::Guard::Ticket, 1> calls = {};
};

/// How a call of one group and one kind of device is guarded.
struct Route {
  std::shared_ptr<detail::GuardedGroup> group;
  int ranks;
  bool on_host;
  bool is_first;  ///< Of this backend's collectives, in which NCCL connects.
  Timeout timeout;
  std::shared_ptr<Batch> batch;  ///< If the group is coalescing.
};

/// Safe on any thread.
class GuardedJob {
 public:
  /// Null if there is none, as in a forked child.
  static std::shared_ptr<GuardedJob> current();
  static void start(Group job);
  static void stop();

  explicit GuardedJob(Group job);

  [[nodiscard]] detail::Guard& guard() const { return *guard_; }

  void add_group(const ProcessGroup& group, std::string name, std::vector<int> job_ranks);
  /// Empty for instep's own backend, and for a group that torch's list does not hold.
  std::optional<Route> route(c10d::ProcessGroup& group, c10::DeviceType device, bool is_collective);
  /// Gives the devices' calls more time, for good: when torch takes it back is not known.
  void extend_timeouts(Timeout extension);
  /// Returns the group's earlier batch.
  std::shared_ptr<Batch> exchange_batch(const ProcessGroup& group, std::shared_ptr<Batch> batch);

 private:
  /// A backend, in one group.
  struct DeviceBackend {
    c10::weak_intrusive_ptr<c10d::Backend> backend;
    bool is_own;
    bool on_host;
    bool has_connected = false;
    bool has_timeout = true;
    Timeout timeout = no_timeout;
    std::optional<Timeout> backends_timeout = std::nullopt;

    void read_timeout();
  };

  struct Known {
    c10::weak_intrusive_ptr<c10d::ProcessGroup> group;  // Keeps its address from being reused.
    std::shared_ptr<detail::GuardedGroup> guarded;
    int ranks;
    std::map<c10::DeviceType, DeviceBackend> by_device = {};
    std::shared_ptr<Batch> batch = nullptr;
  };

  static DeviceBackend backend_of(c10d::ProcessGroup& group, c10::DeviceType device);
  void abort_backends();

  std::mutex mutex_;
  std::unordered_map<const c10d::ProcessGroup*, Known> groups_;
  Timeout extension_{};
  std::unique_ptr<detail::Guard> guard_;  // Last, since its end awaits abort_backends().
};

}  // namespace instep::adapter
