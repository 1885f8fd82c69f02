// Groups' lives and sizes.
#include <gmock/gmock.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <filesystem>

#include "group/core.hpp"
#include "host/arena.hpp"
#include "model.hpp"
#include "ranks.hpp"

namespace instep::test {
namespace {

using detail::tuning::MiB;

std::ptrdiff_t entries_in(const char* folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

TEST(Group, ThirtyTwoRanksWork) {
  run_ranks(32, [](Group& group) { run_random_program(group, 32, 60, MiB / 4); });
}

TEST(Group, SharedMemoryStaysUnder8MiBARank) {
  const detail::Board board;
  for (const int ranks : {1, 2, 32, 700}) {
    const os::Mapping arena(detail::Arena::create(ranks), os::Mapping::Mode::read);
    EXPECT_LE((arena.size() / static_cast<std::size_t>(ranks)) + board.memory().size(), 8 * MiB);
  }
}

TEST(Group, ASubgroupCountsInTheOrderOfItsList) {
  run_ranks(3, [](Group& world) {
    EXPECT_THROW(world.subgroup({0, 0}), std::invalid_argument);
    std::optional<Group> pair = world.subgroup({2, 0});
    ASSERT_EQ(pair.has_value(), world.rank() != 1);
    int value = world.rank();
    if (pair) pair->broadcast(std::span(&value, 1), 0);
    EXPECT_EQ(value, pair ? 2 : 1);
    EXPECT_THROW(world.subgroup({world.rank()}), MismatchError);
  });
}

TEST(Group, AHundredGroupsLeaveNothingBehind) {
  const auto held = [] {
    const std::string maps = os::read_file("/proc/self/maps").value_or("");
    return std::tuple(entries_in("/proc/self/fd"), maps.find("memfd:instep"));
  };
  const auto before = held();
  run_ranks(2, [](Group& world) {
    for (int turn = 0; turn < 100; ++turn) world.subgroup({0, 1}).value().barrier_async().wait();
    EXPECT_LT(entries_in("/proc/self/fd"), 50);
    EXPECT_LT(entries_in("/proc/self/task"), 10);
  });
  EXPECT_EQ(held(), before);
}

/// Address space in which one small file repeats, so that gigabytes cost no memory.
class Repeating {
 public:
  Repeating(std::size_t period, std::size_t periods, std::size_t tail)
      : bytes_((period * periods) + tail),
        data_(static_cast<std::uint8_t*>(::mmap(nullptr, bytes_, PROT_READ | PROT_WRITE,
                                                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1,
                                                0))) {
    const os::Fd file = os::create_shared_memory("repeating", period);
    for (std::size_t i = 0; i < periods; ++i) {
      EXPECT_NE(::mmap(data_ + (i * period), period, PROT_READ | PROT_WRITE,
                       MAP_SHARED | MAP_FIXED | MAP_POPULATE, file.get(), 0),
                MAP_FAILED);
    }
  }
  Repeating(const Repeating&) = delete;
  Repeating& operator=(const Repeating&) = delete;
  ~Repeating() { ::munmap(data_, bytes_); }

  [[nodiscard]] std::span<std::uint8_t> values() const { return {data_, bytes_}; }

 private:
  std::size_t bytes_;
  std::uint8_t* data_;
};

TEST(Huge, CallsOfMoreThan4GiB) {
  run_ranks(2, [](Group& group) {
    const Repeating memory(16 * MiB, 256, 4096);
    const auto values = memory.values();
    values.back() = static_cast<std::uint8_t>(group.rank() + 1);
    group.all_reduce(values, Op::sum);
    EXPECT_EQ(values.back(), 3);
    values.back() = static_cast<std::uint8_t>(group.rank() + 5);
    group.broadcast(values, 1);
    EXPECT_EQ(values.back(), 6);
    values.back() = static_cast<std::uint8_t>(group.rank() + 8);
    if (group.rank() == 0) group.send(values, 1);
    if (group.rank() == 1) group.receive(values, 0);
    EXPECT_EQ(values.back(), 8);
  });
}

TEST(ProcessHandle, KnowsAStopFromADeathWithAndWithoutAPidfd) {
  for (const bool has_pidfd : {true, false}) {
    const pid_t child = ::fork();
    while (child == 0) ::pause();
    const os::ProcessHandle process(child, has_pidfd ? os::open_pidfd(child) : os::Fd());
    const auto deliver = [&](int signal) {
      siginfo_t ignored{};
      ::kill(child, signal);
      ::waitid(P_PID, static_cast<id_t>(child), &ignored,
               (signal == SIGSTOP ? WSTOPPED : WEXITED) | WNOWAIT);
    };
    deliver(SIGSTOP);
    EXPECT_TRUE(process.stopped() && !process.ended());
    deliver(SIGKILL);
    EXPECT_TRUE(process.ended());
    EXPECT_EQ(process.how_it_ended(), "was killed by SIGKILL");
    ::waitpid(child, nullptr, 0);
    EXPECT_TRUE(process.ended());
  }
}

}  // namespace
}  // namespace instep::test
