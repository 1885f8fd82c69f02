// Asks the devices which calls have finished, on a thread of its own. A driver may hold such a
// question for as long as a call is stuck, and the watcher must then go on.
#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include "call/tuning.hpp"
#include "diagnosis/patience.hpp"
#include "instep/detail/guard.hpp"
#include "monitor/process_state.hpp"

namespace instep::detail {

/// Its thread owns all that it uses, and so can be left behind.
class Poller {
 public:
  Poller() {
    std::thread([shared = shared_] { shared->serve(); }).detach();
  }
  Poller(const Poller&) = delete;
  Poller& operator=(const Poller&) = delete;
  ~Poller() {
    std::unique_lock lock(shared_->mutex);
    shared_->must_stop = true;
    shared_->changed.notify_all();
    shared_->changed.wait_for(lock, patience::for_a_stop, [&] { return shared_->has_stopped; });
  }

  /// Calls with the same `queue` finish in order.
  void add(std::uint64_t queue, std::shared_ptr<Tracker> tracker) {
    const std::scoped_lock lock(shared_->mutex);
    shared_->added.emplace_back(queue, std::move(tracker));
  }

  /// If so, calls that seem to be in flight may have finished.
  [[nodiscard]] bool is_held_up() const {
    const std::scoped_lock lock(shared_->mutex);
    return Instant::clock::now() - shared_->began > patience::for_word;
  }

 private:
  struct Shared {
    std::mutex mutex;
    std::condition_variable changed;
    std::vector<std::pair<std::uint64_t, std::shared_ptr<Tracker>>> added;
    Instant began = Instant::clock::now();
    bool must_stop = false;
    bool has_stopped = false;

    void serve() {
      ProcessState::mark_own_thread();
      std::map<std::uint64_t, std::deque<std::shared_ptr<Tracker>>> queues;
      std::unique_lock lock(mutex);
      while (!changed.wait_for(lock, tuning::tick / 2, [&] { return must_stop; })) {
        for (auto& [key, tracker] : std::exchange(added, {})) {
          queues[key].push_back(std::move(tracker));
        }
        began = Instant::clock::now();
        lock.unlock();
        for (auto& [key, queue] : queues) {
          while (!queue.empty() && queue.front()->poll()) queue.pop_front();
        }
        std::erase_if(queues, [](const auto& each) { return each.second.empty(); });
        lock.lock();
      }
      queues.clear();
      added.clear();
      has_stopped = true;
      changed.notify_all();
    }
  };

  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
};

}  // namespace instep::detail
