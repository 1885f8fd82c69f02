// A group's ranks on this host.
#pragma once

#include <vector>

#include "monitor/shared_status.hpp"
#include "os/process.hpp"

namespace instep::detail {

struct LocalPeer {
  os::Mapping board;
  os::ProcessHandle process;
  std::shared_ptr<const os::Fd> heap;  ///< The file of its os::SharedHeap.
};

/// A rank's position in `ranks` is its local rank.
struct LocalRanks {
  Ranks ranks;
  int local_rank;
  SharedStatus status;
  std::vector<LocalPeer> peers;
};

}  // namespace instep::detail
