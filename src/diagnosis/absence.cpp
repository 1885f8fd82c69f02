#include "diagnosis/absence.hpp"

#include <algorithm>

#include "call/settings.hpp"
#include "diagnosis/words.hpp"

namespace instep::detail {
namespace {

std::string place_of(const std::string& call, const std::string& group, const std::string& site) {
  return call + " of " + quoted_group(group) + (site.empty() ? "" : " at " + site);
}

std::string place_of(const Waiting& waiting) {
  return place_of(waiting.call, waiting.group, waiting.site);
}

std::string doing(const PeerState& peer) {
  if (peer.stopped) return "is stopped (by a signal or a debugger)";
  if (peer.silent) return "does not answer: it is stopped, or its host is cut off";
  if (!peer.report) return "has not arrived";
  const Report& report = *peer.report;
  const auto wait = std::ranges::find(report.waits, WaitMode::blocking, &WaitReport::mode);
  if (wait != report.waits.end()) {
    return "has waited " + duration_text(wait->seconds) + " in " +
           place_of(wait->call, wait->group_name, wait->site);
  }
  if (report.last_call.empty()) return "is running, and has made no call yet";
  return "is running; its last call, " + place_of(report.last_call, report.last_group, "") +
         ", began " + duration_text(report.seconds_since_call) + " ago";
}

std::string awaited(const std::vector<PeerState>& late) {
  std::vector<std::string> names;
  names.reserve(late.size());
  for (const PeerState& peer : late) names.push_back(rank_name(peer.rank, peer.job_rank));
  return late.empty() ? "its data" : list_of(names);
}

std::string activities(const std::vector<PeerState>& late) {
  constexpr std::size_t most = 16;
  std::vector<std::vector<std::string>> rows;
  for (const PeerState& peer : late) {
    if (rows.size() < most) rows.push_back({rank_name(peer.rank, peer.job_rank), doing(peer)});
  }
  return table(rows);
}

}  // namespace

Failure explain_loss(const Waiting& waiting, const std::vector<Departure>& gone) {
  Failure failure{.kind = Failure::Kind::peer_lost, .message = {}};
  std::vector<std::string> names;
  std::string details;
  for (const Departure& departure : gone) {
    failure.ranks.push_back(departure.rank);
    names.push_back(rank_name(departure.rank, departure.job_rank));
    if (names.size() <= 4) details += "\n" + names.back() + " " + departure.how;
  }
  failure.message = "lost " + list_of(names) + " while " +
                    rank_name(waiting.rank, waiting.job_rank) + " was in " + place_of(waiting) +
                    details;
  return failure;
}

Failure explain_timeout(const Waiting& waiting, double seconds,
                        const std::vector<PeerState>& late) {
  // PyTorch's tests look for " timeout " in a backend's message.
  Failure failure{.kind = Failure::Kind::timeout,
                  .message = "the timeout of " + duration_text(seconds) + " ran out while " +
                             rank_name(waiting.rank, waiting.job_rank) + " waited for " +
                             awaited(late) + " in " + place_of(waiting) + activities(late)};
  for (const PeerState& peer : late) failure.ranks.push_back(peer.rank);
  return failure;
}

std::string explain_delay(const Waiting& waiting, double seconds,
                          const std::vector<PeerState>& late) {
  return rank_name(waiting.rank, waiting.job_rank) + " has waited " + duration_text(seconds) +
         " for " + awaited(late) + " in " + place_of(waiting) + ", and waits on" + activities(late);
}

Failure explain_other_version(int rank, int version) {
  return {.kind = Failure::Kind::mismatch,
          .message = rank_list({rank}) + " speaks version " + std::to_string(version) +
                     " of instep's protocol, and this rank version " +
                     std::to_string(protocol_version) + "; install the same instep on every host",
          .ranks = {rank}};
}

Failure explain_other_size(int rank, int size, Position me) {
  return {.kind = Failure::Kind::mismatch,
          .message = rank_list({rank}) + " expects " + std::to_string(size) + " ranks, but " +
                     rank_list({me.rank}) + " expects " + std::to_string(me.size),
          .ranks = {rank}};
}

Failure explain_giving_up(int rank, const std::string& error) {
  return {.kind = Failure::Kind::peer_lost,
          .message = rank_list({rank}) + " could not be set up: " + error,
          .ranks = {rank}};
}

}  // namespace instep::detail
