// One process's view across all its groups: who waits for whom, and on which threads.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "monitor/board.hpp"
#include "monitor/members.hpp"
#include "os/shared_heap.hpp"

namespace instep::detail {

/// A process has one. Tests that run ranks as threads give each rank its own.
class ProcessState {
 public:
  static std::shared_ptr<ProcessState> of_this_process();

  ProcessState();

  [[nodiscard]] std::uint64_t process() const { return process_; }
  [[nodiscard]] Board& board() { return board_; }
  [[nodiscard]] os::SharedHeap& heap() const { return *heap_; }

  /// Whether this host has more ranks than cores. Relaxed: it only tunes how to wait.
  [[nodiscard]] bool crowded() const { return crowded_.load(std::memory_order_relaxed); }
  void set_crowded(bool crowded) { crowded_.store(crowded, std::memory_order_relaxed); }

  /// See Report::is_lagging. After an outage, each connection recovers at its own time.
  enum class Lag : std::uint8_t { control, store };
  void set_lagging(Lag lag, bool is_lagging);
  void set_job(std::uint64_t job, Position position);

  /// Others have waited from `since` for a call that this process made at `made`. A span of time
  /// counts once, however many calls were waiting in it.
  void note_late(Instant since, Instant made);

  /// Counts the calling thread, while it lives, among those that might make a call.
  void note_thread();
  /// Whether no other thread might. False on instep's own, which cannot count the language's.
  [[nodiscard]] bool has_one_thread() const;
  /// Keeps the calling thread out of that count, because it is one of instep's own.
  static void mark_own_thread();
  static bool on_own_thread();

  /// While one exists, this process counts as running: the user's callback may make any call.
  using Activity = std::shared_ptr<const void>;
  [[nodiscard]] Activity activity() const { return activity_; }

  void enroll(Members& group);
  void withdraw(Members& group);

  /// `language_threads` is negative if the caller cannot count them.
  void post_wait(const WaitReport& wait, int language_threads);
  void erase_wait(std::uint64_t serial);
  /// Relaxed: the numbers need only differ.
  std::uint64_t next_serial() { return serials_.fetch_add(1, std::memory_order_relaxed); }

  /// The reports of everybody with whom this process shares a group. Each is asked through one
  /// group alone: the `waiting` one if possible, since that also learns how far they have come.
  Reports reports(Members& waiting);
  /// Ends those of this process's groups that a deadlock runs through.
  void spread(const Failure& deadlock);
  void end_all_groups(const Failure& failure);

 private:
  void publish();

  const std::uint64_t process_;
  Board board_;
  // Held even while it is empty, since peers have its file.
  const std::shared_ptr<os::SharedHeap> heap_ = os::SharedHeap::of_this_process();
  std::atomic<bool> crowded_{false};
  std::atomic<std::uint64_t> serials_{0};
  // Their use counts, less one, are the numbers of user threads and of running callbacks.
  const Activity threads_ = std::make_shared<char>();
  const Activity activity_ = std::make_shared<char>();

  std::mutex report_mutex_;
  bool control_lags_ = false;
  bool store_lags_ = false;
  Report report_;
  std::map<std::uint64_t, WaitReport> waits_;
  int language_threads_ = 0;
  Seconds awaited_{};
  Instant awaited_until_;

  std::mutex groups_mutex_;
  std::vector<Members*> groups_;
};

}  // namespace instep::detail
