#pragma once

#include "bootstrap/peer_info.hpp"

namespace instep::detail {

/// The address at which ranks within `extent` reach this one. Unless the settings name it, it is
/// the one on the route to the first of `known_hosts` that is another machine.
std::string choose_address(const Settings& settings, Extent extent,
                           const std::vector<std::string>& known_hosts);

}  // namespace instep::detail
