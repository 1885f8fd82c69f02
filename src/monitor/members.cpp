#include "monitor/members.hpp"

#include "diagnosis/words.hpp"
#include "monitor/process_state.hpp"

namespace instep::detail {

Failure conclude(Members& members, const Failure& failure) {
  Failure cause = members.record(failure);
  if (cause.kind == Failure::Kind::deadlock) members.process_state().spread(cause);
  return cause;
}

void abandon(Members& members, const std::string& how) {
  const int rank = members.me().rank;
  members.record({.kind = Failure::Kind::peer_lost,
                  .message = quoted_group(members.name()) + " has ended, because " +
                             rank_name(rank, members.identity(rank).job_rank) + " " + how,
                  .ranks = {rank}});
  members.leave(how);
}

}  // namespace instep::detail
