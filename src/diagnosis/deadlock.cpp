#include "diagnosis/deadlock.hpp"

#include <algorithm>
#include <set>

#include "call/digest.hpp"
#include "diagnosis/words.hpp"

namespace instep::detail {
namespace {

using Processes = std::set<std::uint64_t>;

bool can_end(const WaitReport& wait, const Processes& stuck) {
  const auto runs = [&](const Identity& peer) { return !stuck.contains(peer.process); };
  if (wait.awaited.empty()) return true;
  return wait.any ? std::ranges::any_of(wait.awaited, runs)
                  : std::ranges::all_of(wait.awaited, runs);
}

/// Starts from all who wait, and frees each with a wait that the free can end, until none is left.
Processes stuck_processes(const Reports& reports, bool free_threads_help) {
  Processes stuck;
  for (const auto& [process, report] : reports) {
    if (!report.waits.empty() && !report.is_lagging &&
        !(free_threads_help && report.has_free_thread)) {
      stuck.insert(process);
    }
  }
  for (std::size_t before = stuck.size() + 1; stuck.size() < before;) {
    before = stuck.size();
    for (const auto& [process, report] : reports) {
      const auto ends = [&](const WaitReport& wait) { return can_end(wait, stuck); };
      if (std::ranges::any_of(report.waits, ends)) stuck.erase(process);
    }
  }
  return stuck;
}

/// The stuck processes that `start` waits for, directly or not.
Processes reached_from(std::uint64_t start, const Reports& reports, const Processes& stuck) {
  Processes reached;
  std::vector<std::uint64_t> next{start};
  while (!next.empty()) {
    const Report& report = reports.at(next.back());
    next.pop_back();
    for (const WaitReport& wait : report.waits) {
      for (const Identity& peer : wait.awaited) {
        if (stuck.contains(peer.process) && reached.insert(peer.process).second) {
          next.push_back(peer.process);
        }
      }
    }
  }
  return reached;
}

template <class Test>
bool all_waits(const Deadlock& now, const Deadlock& earlier, Test test) {
  return std::ranges::equal(now.stuck, earlier.stuck, [&](const Report& a, const Report& b) {
    return a.identity.process == b.identity.process && std::ranges::equal(a.waits, b.waits, test);
  });
}

/// Each stream as a process of its own, which waits for the streams on which its call is not yet
/// due.
Reports streams_of(const Reports& reports, bool only_for_data) {
  Reports streams;
  for (const auto& [process, report] : reports) {
    for (const WaitReport& wait : report.waits) {
      if (wait.head.stream == 0) continue;
      Report& stream = streams[hash_with(process, wait.head.stream)];
      stream.identity = {hash_with(process, wait.head.stream), report.identity.job_rank};
      stream.waits = {wait};
    }
  }
  for (auto& [ignored, stream] : streams) {
    WaitReport& wait = stream.waits.front();
    wait.mode = WaitMode::blocking;
    wait.awaited.clear();
    for (const StreamPlace& place : wait.head.peers) {
      const auto theirs = streams.find(hash_with(place.peer.process, place.stream));
      if (theirs != streams.end() && (place.sends_data || !only_for_data) &&
          theirs->second.waits.front().head.position < place.position) {
        wait.awaited.push_back(theirs->second.identity);
      }
    }
  }
  return streams;
}

}  // namespace

bool Deadlock::has_waits_of(const Deadlock& earlier) const {
  return all_waits(*this, earlier, [](const WaitReport& a, const WaitReport& b) {
    return a.serial == b.serial && a.stage == b.stage;
  });
}

bool Deadlock::confirms(const Deadlock& earlier) const {
  // Two beats, since the look behind the first may have begun before the earlier reports.
  return has_waits_of(earlier) &&
         all_waits(*this, earlier,
                   [](const WaitReport& a, const WaitReport& b) { return a.beat >= b.beat + 2; });
}

Failure Deadlock::explain() const {
  Failure failure{.kind = Failure::Kind::deadlock, .message = {}, .ranks = cycle};
  std::vector<std::vector<std::string>> rows;
  for (const Report& report : stuck) {
    for (const WaitReport& wait : report.waits) {
      std::vector<int> awaited;
      awaited.reserve(wait.awaited.size());
      for (const Identity& peer : wait.awaited) awaited.push_back(peer.job_rank);
      rows.push_back({rank_list({report.identity.job_rank}),
                      (wait.any && awaited.size() > 1 ? "waits for one of " : "waits for ") +
                          rank_list(awaited),
                      "in " + wait.call + " of " + quoted_group(wait.group_name), wait.site});
      failure.groups.push_back(wait.group);
    }
  }
  failure.message =
      "ranks wait for each other in a cycle" + table(rows) +
      "\nMake these calls in the same order on every rank, or " +
      (of_streams ? "put messages into one batch_isend_irecv()." : "one of them asynchronous.");
  return failure;
}

std::optional<Deadlock> find_deadlock(Reports reports, std::uint64_t process) {
  for (auto& [ignored, report] : reports) {
    std::erase_if(report.waits, [](const auto& wait) { return wait.mode == WaitMode::background; });
  }
  Processes stuck = stuck_processes(reports, true);
  const bool certain = stuck.contains(process);
  if (!certain) stuck = stuck_processes(reports, false);
  if (!stuck.contains(process)) return std::nullopt;

  Deadlock deadlock{.stuck = {}, .cycle = {}, .certain = certain};
  Processes involved = reached_from(process, reports, stuck);
  involved.insert(process);
  for (const std::uint64_t member : involved) {
    deadlock.stuck.push_back(reports.at(member));
    if (reached_from(member, reports, stuck).contains(member)) {
      deadlock.cycle.push_back(reports.at(member).identity.job_rank);
    }
  }
  std::ranges::sort(deadlock.stuck, {}, [](const Report& report) {
    return std::pair(report.identity.job_rank, report.identity.process);
  });
  std::ranges::sort(deadlock.cycle);
  return deadlock;
}

std::optional<Deadlock> find_crossing(const Reports& reports, std::uint64_t process,
                                      std::uint64_t stream) {
  for (const bool certain : {true, false}) {
    auto found = find_deadlock(streams_of(reports, certain), hash_with(process, stream));
    if (!found) continue;
    found->certain = certain;
    found->of_streams = true;
    const auto repeats = std::ranges::unique(found->cycle);
    found->cycle.erase(repeats.begin(), repeats.end());
    return found;
  }
  return std::nullopt;
}

}  // namespace instep::detail
