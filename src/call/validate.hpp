#pragma once

#include "call/routes.hpp"

namespace instep::detail {

/// Throws std::invalid_argument, naming the argument, for a call that is wrong on its own.
void validate(const Call& call, Position me);

}  // namespace instep::detail
