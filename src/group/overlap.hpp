// Collectives whose output overlaps their input, or itself.
#pragma once

#include "call/engine.hpp"
#include "call/routes.hpp"

namespace instep::detail {

/// Runs `call` as if all input were read first, and the output's blocks then written in rank order.
/// Engines move data piece by piece, and allow one overlap only: a rank's block for itself may be
/// the very block that it goes to. With any other, the output is received elsewhere and copied.
void run_despite_overlap(Engine& engine, const Call& call, Position me, Waiter& waiter);

}  // namespace instep::detail
