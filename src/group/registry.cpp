// The process's groups and networks by handle, through which its two bindings pass them to each
// other.
#include <map>
#include <mutex>
#include <ranges>

#include "group/core.hpp"

namespace instep::detail {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<std::int64_t, std::weak_ptr<Core>> groups;
  std::map<std::int64_t, std::shared_ptr<Network>> networks;
  std::int64_t handles = 0;
};

Registry& registry() {
  static auto* const instance = new Registry;  // Never destroyed: threads outlive main().
  return *instance;
}

}  // namespace

std::int64_t register_group(const std::shared_ptr<Core>& core) {
  const std::scoped_lock lock(registry().mutex);
  std::erase_if(registry().groups, [](const auto& entry) { return entry.second.expired(); });
  registry().groups.emplace(++registry().handles, core);
  return registry().handles;
}

std::int64_t Access::handle_of(const Group& group) { return core(group).handle(); }

Group Access::group_with(std::int64_t handle) {
  const std::scoped_lock lock(registry().mutex);
  const auto found = registry().groups.find(handle);
  auto core = found == registry().groups.end() ? nullptr : found->second.lock();
  if (!core) throw Error("no open group has the handle " + std::to_string(handle));
  return Group(std::move(core));
}

std::int64_t Access::hand_over(std::shared_ptr<Network> network) {
  const std::scoped_lock lock(registry().mutex);
  registry().networks.emplace(++registry().handles, std::move(network));
  return registry().handles;
}

std::shared_ptr<Network> Access::take_over(std::int64_t handle) {
  const std::scoped_lock lock(registry().mutex);
  const auto found = registry().networks.extract(handle);
  if (!found) throw Error("no network has the handle " + std::to_string(handle));
  return std::move(found.mapped());
}

void Access::close_all() {
  std::unique_lock lock(registry().mutex);
  const auto groups = registry().groups;
  lock.unlock();
  for (const auto& [handle, group] : std::views::reverse(groups)) {
    if (auto core = group.lock()) close(Group(std::move(core)));
  }
}

}  // namespace instep::detail
