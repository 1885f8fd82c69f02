// Messages about ranks that are gone, late or refused.
#pragma once

#include <string>
#include <vector>

#include "call/routes.hpp"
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

/// Why a rank cannot join: it speaks another protocol, expects another size than `me`, or failed.
Failure explain_other_version(int rank, int version);
Failure explain_other_size(int rank, int size, Position me);
Failure explain_giving_up(int rank, const std::string& error);

}  // namespace instep::detail
