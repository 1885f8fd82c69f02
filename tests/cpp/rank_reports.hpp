// Made-up facts about ranks, for the tests of src/diagnosis/.
#pragma once

#include <numeric>

#include "diagnosis/absence.hpp"
#include "diagnosis/deadlock.hpp"

namespace instep::detail {

inline std::vector<int> first_ranks(std::size_t count) {
  std::vector<int> ranks(count);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

/// Differs from the rank, and falls as it rises, so that a mix-up of the two shows.
inline std::uint64_t process_of(int rank) { return static_cast<std::uint64_t>(1000 - rank); }

inline Identity identity_of(int rank) { return {.process = process_of(rank), .job_rank = rank}; }

inline WaitReport wait_for(const std::vector<int>& ranks, WaitMode mode = WaitMode::blocking) {
  WaitReport wait;
  for (const int rank : ranks) wait.awaited.push_back(identity_of(rank));
  wait.mode = mode;
  wait.group = 5;
  wait.group_name = "default";
  wait.call = "barrier()";
  return wait;
}

inline WaitReport wait_for_any(const std::vector<int>& ranks) {
  WaitReport wait = wait_for(ranks);
  wait.any = true;
  wait.call = "recv()";
  return wait;
}

inline Waiting waiting_rank(int rank, int job_rank, const std::string& site = "train.py:9") {
  return {
      .rank = rank, .job_rank = job_rank, .group = "default", .call = "barrier()", .site = site};
}

}  // namespace instep::detail
