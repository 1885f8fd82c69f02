// What the bindings need of a group beyond its public calls.
#pragma once

#include <exception>
#include <functional>
#include <memory>

#include "instep/detail/call.hpp"
#include "instep/detail/network.hpp"
#include "instep/group.hpp"

namespace instep::detail {

/// Runs once when a call has ended, on any thread, before its Work is done. It gets the call's
/// error, if any; what it throws becomes the error.
using Completion = std::function<void(const std::exception_ptr&)>;

struct Access {
  static Core& core(const Group& group) { return *group.core_; }

  static void run(const Group& group, const Call& call);
  /// `completion` keeps the buffers alive, so this Work does not wait when it is destroyed.
  static Work start(const Group& group, Call call, Completion completion);
  /// Says that the caller may wait for `work` by means that instep cannot see.
  static void expect_unseen_wait(const Work& work);
  /// Attach the result to a pending call's future, before a later call is made. The calls of the
  /// callbacks that are attached after it then follow all that has been made so far, or are refused
  /// if their place is not `known`.
  static std::function<void()> order_mark(const Group& group, bool known);

  /// A number by which another library of this process finds the group, while any copy lives.
  static std::int64_t handle_of(const Group& group);
  static Group group_with(std::int64_t handle);
  static int job_rank(const Group& group, int rank);
  /// Why the next collective would fail; null if it would not.
  static std::exception_ptr failure(const Group& group);

  /// Uninitialised memory from the group's pool of shared buffers.
  static std::shared_ptr<std::byte> allocate(const Group& group, std::size_t bytes);

  /// Passes a network from one library of this process to another, by a number that serves once.
  static std::int64_t hand_over(std::shared_ptr<Network> network);
  static std::shared_ptr<Network> take_over(std::int64_t handle);

  /// Finishes the queued collectives, then leaves the group.
  static void close(const Group& group);
  /// The same for all of this process's groups, the newest first.
  static void close_all();
  /// Ends the group on every rank at once.
  static void abort(const Group& group);
};

}  // namespace instep::detail
