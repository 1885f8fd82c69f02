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

std::shared_ptr<std::byte> Access::allocate(const Group& group, std::size_t bytes) {
  return core(group).pool().take(bytes);
}

std::function<void()> Access::order_mark(const Group& group, bool known) {
  return core(group).queue(Sequence::backend).order_mark(known);
}

int Access::job_rank(const Group& group, int rank) {
  return core(group).group_state().identity(rank).job_rank;
}

std::exception_ptr Access::failure(const Group& group) {
  const GroupState& state = core(group).group_state();
  if (state.has_ended()) return state.cause().error();
  const std::vector<Departure> gone = state.departures(state.everyone());
  if (gone.empty()) return nullptr;
  return std::make_exception_ptr(PeerLostError(gone.front().how, {gone.front().rank}));
}

void Access::close(const Group& group) {
  const std::string error = runtime().current_error();
  runtime().unlocked([&] { core(group).close(error); });
}

void Access::abort(const Group& group) { core(group).abort("aborted the group"); }

}  // namespace instep::detail
