/// @file
/// instep keeps the processes of a data-parallel job in step. This header is the whole interface.
///
/// The core needs neither torch nor Python. Without torch a job has one host.
///
/// ```sh
/// cmake -S . -B build/release && cmake --build build/release -j
/// cmake --install build/release --prefix ~/.local
/// ```
///
/// ```cmake
/// find_package(instep REQUIRED)
/// target_link_libraries(train PRIVATE instep::instep)
/// ```
///
/// ```cpp
/// #include <instep/instep.hpp>
///
/// auto world = instep::Group::from_environment();  // torchrun, mpirun, srun or alone
/// world.broadcast(std::span(weights), /*root=*/0);
/// world.all_reduce(std::span(gradients), instep::Op::sum);
/// ```
///
/// `examples/cpp` trains a model this way.
///
/// If one rank has a bad argument or too little memory in `once`, `gather_rows`, `top_k` or
/// `average`, it throws std::invalid_argument or std::bad_alloc. The others throw a RemoteError,
/// and the group stays usable.
#pragma once

#include "instep/average.hpp"  // IWYU pragma: export
#include "instep/group.hpp"    // IWYU pragma: export
#include "instep/once.hpp"     // IWYU pragma: export
#include "instep/rows.hpp"     // IWYU pragma: export
#include "instep/shard.hpp"    // IWYU pragma: export
#include "instep/shared.hpp"   // IWYU pragma: export
