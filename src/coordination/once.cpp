#include "instep/once.hpp"

#include "coordination/segments.hpp"

namespace instep::detail {

std::string once_as_bytes(Group& group, const std::function<std::string()>& work,
                          const CallOptions& options) {
  const Route route{Operation::broadcast, 0, options.with_label("once()")};
  bool failed = false;
  if (group.rank() != 0) {
    group.broadcast(std::span(&failed, 1), 0, route.options);
    std::string text = move_bytes(group, route, {}).at(0);
    if (failed) throw RemoteError("rank 0 failed in once(): " + text, {0});
    return text;
  }
  std::string text;
  std::exception_ptr error;
  try {
    text = work();
  } catch (const std::exception& thrown) {
    error = std::current_exception();
    text = thrown.what();
  } catch (...) {
    error = std::current_exception();
    text = "an exception that is no std::exception";
  }
  failed = error != nullptr;
  group.broadcast(std::span(&failed, 1), 0, route.options);
  move_bytes(group, route, {text});
  if (error) std::rethrow_exception(error);
  return text;
}

}  // namespace instep::detail
