// Gloo's collectives as the core's network.
#pragma once

#include "backend.hpp"

namespace instep::adapter {

/// `holder` has a Gloo that connects lazily, and a store of this process alone.
std::shared_ptr<detail::Network> network_of(const ProcessGroup& holder);

}  // namespace instep::adapter
