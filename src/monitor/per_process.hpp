#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

namespace instep::detail {

/// The T of a ProcessState's process(), made from `arguments` unless somebody still holds one.
template <class T, class... Arguments>
std::shared_ptr<T> one_for_process(std::uint64_t process, const Arguments&... arguments) {
  static std::mutex mutex;
  // Never destroyed: threads outlive main().
  static auto* const all = new std::map<std::uint64_t, std::weak_ptr<T>>;
  const std::scoped_lock lock(mutex);
  std::erase_if(*all, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<T> one = (*all)[process].lock();
  if (!one) (*all)[process] = one = std::make_shared<T>(arguments...);
  return one;
}

}  // namespace instep::detail
