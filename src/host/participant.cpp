#include "host/participant.hpp"

#include <unistd.h>

#include <algorithm>

#include "os/process.hpp"

namespace instep::detail {
namespace {

thread_local bool is_own_thread = false;

}  // namespace

std::shared_ptr<Participant> Participant::of_this_process() {
  static std::mutex mutex;
  static std::weak_ptr<Participant> current;
  static unsigned generation = 0;
  const std::scoped_lock lock(mutex);
  std::shared_ptr<Participant> participant = current.lock();
  if (!participant || generation != os::fork_generation()) {
    current = participant = std::make_shared<Participant>();
    generation = os::fork_generation();
  }
  return participant;
}

Participant::Participant() : process_(os::random_number() | 1U) {
  report_.identity.process = process_;
  report_.pid = ::getpid();
  publish();
}

void Participant::set_job(std::uint64_t job, Position position) {
  const std::scoped_lock lock(report_mutex_);
  report_.job = job;
  report_.identity.job_rank = position.rank;
  report_.job_size = position.size;
  publish();
}

void Participant::note_thread() {
  thread_local std::uint64_t noted_for = 0;
  if (noted_for == process_ || is_own_thread) return;
  thread_local Activity token;
  token = threads_;
  noted_for = process_;
}

void Participant::mark_own_thread() { is_own_thread = true; }
bool Participant::on_own_thread() { return is_own_thread; }

void Participant::enroll(Members& group) {
  const std::scoped_lock lock(groups_mutex_);
  groups_.push_back(&group);
}

void Participant::withdraw(Members& group) {
  const std::scoped_lock lock(groups_mutex_);
  std::erase(groups_, &group);
}

void Participant::post_wait(const WaitReport& wait, int language_threads) {
  const std::scoped_lock lock(report_mutex_);
  waits_[wait.serial] = wait;
  if (language_threads >= 0) language_threads_ = language_threads;
  publish();
}

void Participant::erase_wait(std::uint64_t serial) {
  const std::scoped_lock lock(report_mutex_);
  waits_.erase(serial);
  publish();
}

void Participant::publish() {
  report_.waits.clear();
  for (const auto& [serial, wait] : waits_) report_.waits.push_back(wait);
  const auto blocked = std::ranges::count(report_.waits, Stance::blocking, &WaitReport::stance);
  const long threads = std::max<long>(language_threads_, threads_.use_count() - 1);
  const bool presumes =
      std::ranges::count(report_.waits, Stance::presumed, &WaitReport::stance) > 0;
  report_.has_free_thread = threads > blocked || presumes || activity_.use_count() > 1;
  board_.post(report_);
}

Survey Participant::survey() {
  Survey survey;
  if (auto own = read_board(board_.memory())) survey.emplace(process_, std::move(*own));
  const std::scoped_lock lock(groups_mutex_);
  for (Members* group : groups_) group->collect(survey);
  return survey;
}

void Participant::spread(const Failure& deadlock) {
  Failure everywhere = deadlock;
  everywhere.call = 0;
  const std::scoped_lock lock(groups_mutex_);
  for (Members* group : groups_) {
    if (std::ranges::count(deadlock.groups, group->id()) > 0) group->record(everywhere);
  }
}

}  // namespace instep::detail
