// Work that one rank does for all.
#pragma once

#include <functional>
#include <source_location>
#include <string>
#include <type_traits>

#include "instep/group.hpp"

namespace instep {

namespace detail {
std::string once_as_bytes(Group& group, const std::function<std::string()>& work,
                          const CallOptions& options);
}  // namespace detail

/// Runs `work` on rank 0 while the others wait, and returns its result on all: nothing, a
/// std::string or plain data. If it throws, the others get a RemoteError.
template <class Function>
auto once(Group& group, Function work,
          const CallOptions& options = std::source_location::current()) {
  using Result = std::invoke_result_t<Function>;
  if constexpr (std::is_void_v<Result>) {
    detail::once_as_bytes(
        group,
        [&] {
          work();
          return std::string();
        },
        options);
  } else if constexpr (std::is_same_v<Result, std::string>) {
    return detail::once_as_bytes(group, std::ref(work), options);
  } else {
    Result result{};
    once(group, [&] { result = work(); }, options);
    group.broadcast(std::span(&result, 1), 0, options);
    return result;
  }
}

}  // namespace instep
