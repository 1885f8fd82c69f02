// Runs one collective, and finds out what went wrong if it fails.
#pragma once

#include "group/context.hpp"
#include "group/task.hpp"

namespace instep::detail {

/// `task` is null for a call that runs on the thread that made it.
void run_collective(const Context& context, const Call& call, CallNumber number, const Task* task);

/// Adds to a counter of `owner`, and returns its earlier value. `call` names the wait in errors.
std::int64_t add_to_counter(const Context& context, const Call& call, int owner, int counter,
                            std::int64_t amount);

/// Waits for something that is no collective, and that the loss of any rank makes pointless.
void await_with_group(const Context& context, const Call& call, os::Doorbell& bell, Ready ready);

}  // namespace instep::detail
