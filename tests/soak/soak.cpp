// A long run of real processes, outside CI: instep_soak [CALLS [KILLS]]
//
// First random programs, checked against the serial model. Then jobs in which one rank is killed
// at a random moment; every other rank must have right values to the end, and then raise. Calls use
// ordinary memory and shared buffers, and a rank must end with no descriptor of theirs open.
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <iostream>
#include <thread>

#include "../cpp/model.hpp"
#include "bootstrap/join.hpp"

namespace {

using instep::Group;
using Clock = std::chrono::steady_clock;

constexpr std::size_t most_bytes = std::size_t{256} << 10U;
constexpr unsigned hang_limit_seconds = 600;

std::ptrdiff_t entries_in(const char* folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

/// Forks the ranks, and returns once all have joined. Each exits with 0 if `body` returns true.
template <class Body>
std::vector<pid_t> start_job(int ranks, bool small_pieces, Body body) {
  const std::string name = std::to_string(instep::os::random_number());
  std::array<int, 2> joined{};
  if (::pipe(joined.data()) != 0) instep::os::fail("open a pipe");
  std::vector<pid_t> pids;
  for (int rank = 0; rank < ranks; ++rank) {
    if (pids.emplace_back(::fork()) != 0) continue;
    ::alarm(hang_limit_seconds);
    const auto descriptors = entries_in("/proc/self/fd");
    bool good = false;
    try {
      instep::detail::JoinRequest request{.position = {rank, ranks}};
      // So that small calls too take many chunks, and use shared buffers in place.
      if (small_pieces) request.settings.chunk_bytes = 4096;
      Group group = instep::detail::join_by_name(name, request);
      group.barrier();
      ::close(joined[1]);
      good = body(group);
    } catch (const std::exception& error) {
      std::cerr << "rank " << rank << ": " << error.what() << '\n';
    }
    ::_exit(good && entries_in("/proc/self/fd") == descriptors - 1 ? 0 : 1);
  }
  ::close(joined[1]);
  char none = 0;
  if (::read(joined[0], &none, 1) != 0) instep::os::fail("wait for the ranks");
  ::close(joined[0]);
  return pids;
}

int count_failures(const std::vector<pid_t>& pids, pid_t victim = 0) {
  int failures = 0;
  for (const pid_t pid : pids) {
    int status = 0;
    ::waitpid(pid, &status, 0);
    failures += pid != victim && status != 0 ? 1 : 0;
  }
  return failures;
}

/// A rank that was waiting for a survivor names that one, which has left in turn. Either way the
/// error must be a loss, and come after the kill.
bool survives(Group& group, std::uint64_t seed, int victim) {
  try {
    instep::test::run_random_program(group, seed, INT64_MAX, most_bytes);
  } catch (const instep::PeerLostError& error) {
    const auto& group_state = instep::detail::Access::core(group).group_state();
    if (std::ranges::count(error.ranks(), victim) == 0 && group_state.departures({victim}).empty())
      throw;
    return true;
  } catch (const instep::DeadlockError& error) {
    // A receive from any source outlives one sender, and may then close a cycle.
    if (std::string_view(error.what()).find("(gone: ") == std::string_view::npos) throw;
    return true;
  }
  return false;
}

}  // namespace

// NOLINTNEXTLINE(misc-const-correctness): main's signature is fixed.
int main(int count, char** arguments) try {
  const long calls = count > 1 ? std::stol(arguments[1]) : 1'000'000;
  const long kills = count > 2 ? std::stol(arguments[2]) : 200;
  constexpr long calls_per_job = 25'000;
  const auto files = entries_in("/dev/shm");
  int failures = 0;
  for (long job = 0; job * calls_per_job < calls; ++job) {
    failures +=
        count_failures(start_job(2 + static_cast<int>(job % 7), job % 2 == 0, [&](Group& group) {
          instep::test::run_random_program(group, static_cast<std::uint64_t>(job),
                                           std::min(calls_per_job, calls - (job * calls_per_job)),
                                           most_bytes);
          return true;
        }));
  }
  std::mt19937_64 random(static_cast<std::uint64_t>(kills));
  Clock::duration slowest{};
  for (long job = 0; job < kills; ++job) {
    const int ranks = 2 + static_cast<int>(job % 7);
    const std::uint64_t seed = random();
    const auto victim = static_cast<int>(random() % static_cast<unsigned>(ranks));
    const auto pids =
        start_job(ranks, job % 2 == 0, [&](Group& group) { return survives(group, seed, victim); });
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 50'000));
    const pid_t pid = pids[static_cast<std::size_t>(victim)];
    const auto killed_at = Clock::now();
    ::kill(pid, SIGKILL);
    failures += count_failures(pids, pid);
    slowest = std::max(slowest, Clock::now() - killed_at);
  }
  const auto left = entries_in("/dev/shm") - files;
  std::cout << calls << " calls, " << kills << " kills: " << failures << " ranks failed, " << left
            << " files left; all had exited at most "
            << std::chrono::duration<double, std::milli>(slowest).count() << " ms after a kill\n";
  return failures == 0 && left <= 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
