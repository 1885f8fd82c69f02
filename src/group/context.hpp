// The parts of a group that its collectives and its messages both use.
#pragma once

#include "call/settings.hpp"
#include "monitor/group_state.hpp"

namespace instep::detail {

struct Context {
  GroupState& group_state;
  Engine& engine;
  const Settings& settings;
  Timeout default_timeout;

  [[nodiscard]] Timeout timeout_of(const Call& call) const {
    return call.options.timeout.value_or(default_timeout);
  }
};

}  // namespace instep::detail
