// instep keeps the processes of a data-parallel job in step. This header is the whole interface.
#pragma once

#include "instep/average.hpp"  // IWYU pragma: export
#include "instep/group.hpp"    // IWYU pragma: export
#include "instep/once.hpp"     // IWYU pragma: export
#include "instep/rows.hpp"     // IWYU pragma: export
#include "instep/shard.hpp"    // IWYU pragma: export
#include "instep/shared.hpp"   // IWYU pragma: export
