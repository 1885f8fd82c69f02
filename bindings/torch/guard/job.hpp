// The guarded job of this process: its groups, and their backends.
#pragma once

#include <deque>

#include "../backend.hpp"
#include "trackers.hpp"
#include "turns.hpp"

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
  int rank;
  bool on_host;
  bool sets_batches_apart;  ///< Whether a message in a batch matches only another in a batch.
  bool is_first;            ///< Of this backend's collectives, in which NCCL connects.
  Timeout timeout;
  std::shared_ptr<Batch> batch;  ///< If the group is coalescing.
  Turns* turns;                  ///< They last as long as the job.
};

/// Safe on any thread.
class GuardedJob {
 public:
  /// Null if there is none, as in a forked child.
  static std::shared_ptr<GuardedJob> current();
  /// Without `all_backends`, only Gloo is guarded.
  static void start(Group job, bool all_backends);
  static void stop();

  GuardedJob(Group job, bool all_backends);

  [[nodiscard]] detail::Guard& guard() const { return *guard_; }

  void add_group(const ProcessGroup& group, std::string name, std::vector<int> job_ranks,
                 bool sets_batches_apart);
  void remove_group(const ProcessGroup& group);
  /// Empty for a backend that is not guarded, and for a group that torch's list does not hold.
  std::optional<Route> route(c10d::ProcessGroup& group, c10::DeviceType device, bool is_collective);
  /// Gives the devices' calls more time, for good: when torch takes it back is not known.
  void extend_timeouts(Timeout extension);
  /// Returns the group's earlier batch.
  std::shared_ptr<Batch> exchange_batch(const ProcessGroup& group, std::shared_ptr<Batch> batch);

 private:
  /// A backend, in one group.
  struct DeviceBackend {
    c10::intrusive_ptr<c10d::Backend> backend;
    bool is_guarded;
    bool on_host;
    Turns* turns;
    bool has_connected = false;
    bool has_timeout = true;
    Timeout timeout = no_timeout;
    std::optional<Timeout> backends_timeout = std::nullopt;

    void read_timeout();
  };

  struct Known {
    ProcessGroup group;  // For as long as torch's own list has it.
    std::shared_ptr<detail::GuardedGroup> guarded;
    bool sets_batches_apart;
    std::map<c10::DeviceType, DeviceBackend> by_device = {};
    std::shared_ptr<Batch> batch = nullptr;
  };

  DeviceBackend backend_of(Known& known, c10::DeviceType device);
  void abort_backends();

  const bool all_backends_;
  std::mutex mutex_;
  std::unordered_map<const c10d::ProcessGroup*, Known> groups_;
  std::deque<Turns> turns_;
  Timeout extension_{};
  std::unique_ptr<detail::Guard> guard_;  // Last, since its end awaits abort_backends().
};

}  // namespace instep::adapter
