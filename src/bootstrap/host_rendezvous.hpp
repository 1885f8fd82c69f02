// How the ranks of one host find each other and come to share an arena.
#pragma once

#include <string>
#include <vector>

#include "call/settings.hpp"
#include "host/arena.hpp"
#include "monitor/local_ranks.hpp"
#include "monitor/members.hpp"

namespace instep::detail {

/// What the ranks of a host share once they have met.
struct Host {
  LocalRanks local;
  std::vector<Arena> arenas;  ///< One for each sequence.
};

/// The first of `ranks` listens on the socket `name`, and hands each of the others the shared
/// memory and everybody's board, liveness descriptor and heap. Nothing polls a bell here, so
/// `waiter` must wake by itself.
Host rendezvous_on_host(const std::string& name, const Ranks& ranks, Members& members,
                        const Settings& settings, Waiter& waiter);

}  // namespace instep::detail
