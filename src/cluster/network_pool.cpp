#include "cluster/network_pool.hpp"

#include <algorithm>

#include "monitor/per_process.hpp"
#include "os/fd.hpp"

namespace instep::detail {
namespace {

// Each holds some descriptors, threads and buffers.
constexpr std::size_t most_idle_gloo_groups = 12;
constexpr int most_idle_of_the_same_leaders = 3;

/// Moves those that `picks`, to be destroyed outside the lock.
template <class List>
void move_picked(List& from, List& to, const auto& picks) {
  for (auto each = from.begin(); each != from.end();) {
    const auto at = each++;
    if (picks(**at)) to.splice(to.end(), from, at);
  }
}

}  // namespace

void GlooGroup::start(std::size_t chunk, const Transfer& transfer) {
  const auto on_end = [progress = progress_, slot = chunk % buffers_.size()](const auto& error) {
    const std::scoped_lock lock(progress->mutex);
    --progress->running.at(slot);
    if (error && !progress->error) progress->error = Error{*error};
    progress->bell.ring();
  };
  has_been_used_ = true;
  std::unique_lock lock(progress_->mutex);
  ++progress_->running.at(chunk % buffers_.size());
  lock.unlock();
  try {
    network_->start(transfer, on_end);
  } catch (const std::exception& error) {
    on_end(std::optional<std::string>(error.what()));
  }
}

bool GlooGroup::has_finished(std::size_t chunk) const {
  const std::scoped_lock lock(progress_->mutex);
  return progress_->running.at(chunk % buffers_.size()) == 0 && !progress_->error;
}

bool GlooGroup::is_idle() const {
  const std::scoped_lock lock(progress_->mutex);
  return std::ranges::max(progress_->running) == 0;
}

std::optional<GlooGroup::Error> GlooGroup::error() const {
  const std::scoped_lock lock(progress_->mutex);
  return progress_->error;
}

std::shared_ptr<NetworkPool> NetworkPool::of(std::uint64_t process) {
  return one_for_process<NetworkPool>(process);
}

void NetworkPool::add_user(std::uint64_t leaders) {
  const std::scoped_lock lock(mutex_);
  ++users_[leaders];
}

void NetworkPool::remove_user(std::uint64_t leaders) {
  retire(nullptr);
  GlooGroups closed;
  const std::scoped_lock lock(mutex_);
  if (--users_.at(leaders) > 0) return;
  users_.erase(leaders);
  move_picked(idle_, closed, [&](const GlooGroup& each) { return each.leaders() == leaders; });
}

std::unique_ptr<GlooGroup> NetworkPool::take(std::uint64_t leaders, std::uint64_t preferred) {
  const std::scoped_lock lock(mutex_);
  const auto best = std::ranges::min_element(idle_, {}, [&](const auto& each) {
    return std::tuple(each->leaders() != leaders, each->id() != preferred, each->id());
  });
  if (best == idle_.end() || (*best)->leaders() != leaders) return nullptr;
  std::unique_ptr<GlooGroup> taken = std::move(*best);
  idle_.erase(best);
  return taken;
}

void NetworkPool::give_back(std::unique_ptr<GlooGroup> gloo_group) {
  GlooGroups closed;
  const std::scoped_lock lock(mutex_);
  const std::uint64_t leaders = gloo_group->leaders();
  const bool is_spare =
      !gloo_group->has_been_used() && std::ranges::count(idle_, leaders, &GlooGroup::leaders) > 0;
  (is_spare ? closed : idle_).push_front(std::move(gloo_group));
  std::size_t kept = 0;
  int alike = 0;
  move_picked(idle_, closed, [&](const GlooGroup& each) {
    return (each.leaders() == leaders && ++alike > most_idle_of_the_same_leaders) ||
           ++kept > most_idle_gloo_groups;
  });
}

void NetworkPool::retire(std::unique_ptr<GlooGroup> gloo_group) {
  static std::mutex mutex;
  // Never destroyed, since that could block; and a forked child has none of their threads.
  static auto* const retired = new std::map<unsigned, GlooGroups>;
  GlooGroups closed;
  const std::scoped_lock lock(mutex);
  GlooGroups& own = (*retired)[os::fork_generation()];
  if (gloo_group) own.push_back(std::move(gloo_group));
  move_picked(own, closed, [](const GlooGroup& each) { return each.is_idle(); });
}

}  // namespace instep::detail
