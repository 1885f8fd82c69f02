// How the ranks of one host find each other and come to share an arena.
#pragma once

#include <string>
#include <vector>

#include "call/settings.hpp"
#include "host/arena.hpp"
#include "host/members.hpp"
#include "os/process.hpp"

namespace instep::detail {

struct Neighbour {
  os::Mapping board;
  os::ProcessHandle process;
};

/// A group's ranks on this host, in the order of their seats.
struct Party {
  Ranks ranks;
  int seat;
  Arena arena;
  std::vector<Neighbour> neighbours;
};

/// The first of `ranks` listens on the socket `name`, and hands each of the others the arena and
/// everybody's board and pidfd. Nothing polls a bell here, so `waiter` must wake by itself.
Party meet(const std::string& name, const Ranks& ranks, Members& members, const Settings& settings,
           Waiter& waiter);

/// The refusal for a peer that speaks another protocol.
Failure other_version(int rank, int version);

}  // namespace instep::detail
