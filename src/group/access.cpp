#include "instep/detail/access.hpp"

#include "group/core.hpp"

namespace instep::detail {

void Access::run(const Group& group, const Call& call) { core(group).run(call); }

Work Access::start(const Group& group, Call call, Completion completion) {
  Work work(group.core_, core(group).start(std::move(call), std::move(completion)));
  work.waits_at_end_ = false;
  return work;
}

void Access::expect_unseen_wait(const Work& work) { work.task_->expect_unseen_wait(); }

void Access::attach(const Group& group, const std::shared_ptr<Network>& network) {
  core(group).parts().engine->attach(network);
}

void Access::close(const Group& group) {
  const std::string error = runtime().current_error();
  runtime().unlocked([&] { core(group).close(error); });
}

void Access::abort(const Group& group) { core(group).abort("aborted the group"); }

}  // namespace instep::detail
