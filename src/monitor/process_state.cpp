#include "monitor/process_state.hpp"

#include <unistd.h>

#include <algorithm>

#include "instep/detail/runtime.hpp"
#include "os/process.hpp"

namespace instep::detail {
namespace {

thread_local bool is_own_thread = false;

}  // namespace

std::shared_ptr<ProcessState> ProcessState::of_this_process() {
  static std::mutex mutex;
  static std::weak_ptr<ProcessState> current;
  static unsigned generation = 0;
  const std::scoped_lock lock(mutex);
  std::shared_ptr<ProcessState> process_state = current.lock();
  if (!process_state || generation != os::fork_generation()) {
    current = process_state = std::make_shared<ProcessState>();
    generation = os::fork_generation();
  }
  return process_state;
}

ProcessState::ProcessState() : process_(os::random_number() | 1U) {
  report_.identity.process = process_;
  report_.pid = ::getpid();
  publish();
}

void ProcessState::set_job(std::uint64_t job, Position position) {
  const std::scoped_lock lock(report_mutex_);
  report_.job = job;
  report_.identity.job_rank = position.rank;
  report_.job_size = position.size;
  publish();
}

void ProcessState::set_lagging(Lag lag, bool is_lagging) {
  const std::scoped_lock lock(report_mutex_);
  (lag == Lag::control ? control_lags_ : store_lags_) = is_lagging;
  const bool any = control_lags_ || store_lags_;
  if (std::exchange(report_.is_lagging, any) != any) publish();
}

void ProcessState::note_late(Instant since, Instant made) {
  if (made <= since) return;
  const std::scoped_lock lock(report_mutex_);
  if (made <= awaited_until_) return;
  awaited_ += made - std::max(since, awaited_until_);
  awaited_until_ = made;
  board_.post_awaited(awaited_);
}

void ProcessState::note_thread() {
  thread_local std::uint64_t noted_for = 0;
  if (noted_for == process_ || is_own_thread) return;
  thread_local Activity token;
  token = threads_;
  noted_for = process_;
}

bool ProcessState::has_one_thread() const {
  return !is_own_thread && runtime().threads() <= 1 && threads_.use_count() - 1 <= 1;
}

void ProcessState::mark_own_thread() { is_own_thread = true; }
bool ProcessState::on_own_thread() { return is_own_thread; }

void ProcessState::enroll(Members& group) {
  const std::scoped_lock lock(groups_mutex_);
  groups_.push_back(&group);
}

void ProcessState::withdraw(Members& group) {
  const std::scoped_lock lock(groups_mutex_);
  std::erase(groups_, &group);
}

void ProcessState::post_wait(const WaitReport& wait, int language_threads) {
  const std::scoped_lock lock(report_mutex_);
  waits_[wait.serial] = wait;
  if (language_threads >= 0) language_threads_ = language_threads;
  publish();
}

void ProcessState::erase_wait(std::uint64_t serial) {
  const std::scoped_lock lock(report_mutex_);
  waits_.erase(serial);
  publish();
}

void ProcessState::publish() {
  report_.waits.clear();
  for (const auto& [serial, wait] : waits_) report_.waits.push_back(wait);
  const auto blocked = std::ranges::count(report_.waits, WaitMode::blocking, &WaitReport::mode);
  const long threads = std::max<long>(language_threads_, threads_.use_count() - 1);
  const bool presumes =
      std::ranges::count(report_.waits, WaitMode::presumed, &WaitReport::mode) > 0;
  report_.has_free_thread = threads > blocked || presumes || activity_.use_count() > 1;
  board_.post(report_);
}

Reports ProcessState::reports(Members& waiting) {
  Reports reports;
  if (auto own = read_board(board_.memory())) reports.emplace(process_, std::move(*own));
  waiting.collect(reports);
  const std::scoped_lock lock(groups_mutex_);
  for (Members* group : groups_) group->collect(reports);
  for (const Members* group : groups_) group->correct(reports);
  return reports;
}

void ProcessState::spread(const Failure& deadlock) {
  Failure everywhere = deadlock;
  everywhere.call = 0;
  const std::scoped_lock lock(groups_mutex_);
  for (Members* group : groups_) {
    if (std::ranges::count(deadlock.groups, group->id()) > 0) group->record(everywhere);
  }
}

void ProcessState::end_all_groups(const Failure& failure) {
  const std::scoped_lock lock(groups_mutex_);
  for (Members* group : groups_) group->record(failure);
}

}  // namespace instep::detail
