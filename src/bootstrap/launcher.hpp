// What torchrun, mpirun and srun tell a rank through its environment.
#pragma once

#include <optional>
#include <string>

#include "call/routes.hpp"

namespace instep::detail {

struct StoreAddress {
  std::string host;
  int port;
  bool served_here;  ///< By this rank, and not by another or by the launcher.
};

struct Launch {
  Position position;
  int local_rank;
  bool spans_hosts;  ///< As the launcher sees it; ranks find out for themselves.
  std::string job;   ///< The same on all ranks, and different for another job on this host.
  std::optional<StoreAddress> store;  ///< If the environment names or implies one.
};

/// Empty without a launcher. Throws std::invalid_argument for variables that make no sense.
std::optional<Launch> read_launch();

}  // namespace instep::detail
