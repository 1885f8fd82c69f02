// What torchrun, mpirun and srun tell a rank through its environment.
#pragma once

#include <optional>
#include <string>

#include "call/routes.hpp"

namespace instep::detail {

struct Launch {
  Position position;
  int local_rank;
  bool spans_hosts;  ///< As the launcher sees it; ranks find out for themselves.
  std::string job;   ///< The same on all ranks, and different for another job on this host.
};

/// Empty without a launcher. Throws std::invalid_argument for variables that make no sense.
std::optional<Launch> read_launch();

}  // namespace instep::detail
