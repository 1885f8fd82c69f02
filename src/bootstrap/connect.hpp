// Opens a control connection to every rank on another host.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "cluster/channel.hpp"

namespace instep::detail {

/// The address at which other hosts reach this one. Pretend hosts on `one_machine` use loopback.
std::string choose_address(const Settings& settings, const std::string& store_host,
                           bool one_machine);

/// Puts this rank's value in the store, and returns every rank's.
using Publish = FunctionRef<std::vector<std::string>(const std::string&)>;

/// The port is open only until all have connected, and admits only those who know its token.
std::map<int, Contact> connect_hosts(const GroupState& group_state, const Settings& settings,
                                     const std::string& address, Publish publish, Waiter& waiter);

}  // namespace instep::detail
