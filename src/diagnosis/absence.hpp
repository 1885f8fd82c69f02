// Messages about ranks that are gone or late.
#pragma once

#include <string>
#include <vector>

#include "diagnosis/failure.hpp"
#include "diagnosis/report.hpp"

namespace instep::detail {

/// The rank that is waiting, and in what.
struct Waiting {
  int rank;
  int job_rank;
  std::string group;
  std::string call;
  std::string site;
};

Failure explain_loss(const Waiting& waiting, const std::vector<Departure>& gone);
Failure explain_timeout(const Waiting& waiting, double seconds, const std::vector<PeerState>& late);
std::string explain_delay(const Waiting& waiting, double seconds,
                          const std::vector<PeerState>& late);

}  // namespace instep::detail
