// The door through which the bindings reach a group.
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
  static void attach(const Group& group, const std::shared_ptr<Network>& network);
  /// Finishes the queued collectives, then leaves the group.
  static void close(const Group& group);
  /// Ends the group on every rank at once.
  static void abort(const Group& group);
};

}  // namespace instep::detail
