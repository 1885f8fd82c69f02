// Collectives that use the peers' shared buffers, and what a failure in the middle of one leaves.
#include <gmock/gmock.h>
#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <latch>
#include <numeric>
#include <thread>

#include "host/stage_writer.hpp"
#include "model.hpp"
#include "os/fd.hpp"
#include "ranks.hpp"

namespace instep::test {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t many = std::size_t{1} << 17U;  // Enough, even if ranks outnumber cores.

/// Holds up the thread that touches a page of this mapping, as SIGSTOP would, until it is opened.
class Trap {
 public:
  explicit Trap(void* page) {
    trapped = page;
    sprung = opened = false;
    struct sigaction action{};
    action.sa_handler = [](int) {
      sprung = true;
      while (!opened) std::this_thread::sleep_for(1ms);
      ::mprotect(trapped, 1, PROT_READ | PROT_WRITE);
    };
    ::sigaction(SIGSEGV, &action, &earlier_);
    ::mprotect(page, 1, PROT_NONE);
  }
  Trap(const Trap&) = delete;
  Trap& operator=(const Trap&) = delete;
  ~Trap() { ::sigaction(SIGSEGV, &earlier_, nullptr); }

  /// Lets `work` time out, once a peer is held up in it.
  static void time_out(const Work& work) {
    while (!sprung && !work.done()) std::this_thread::sleep_for(1ms);
    EXPECT_THROW(work.wait(50ms), TimeoutError);
  }

  // Sequentially consistent: speed does not matter here.
  static inline std::atomic<bool> sprung;
  static inline std::atomic<bool> opened;

 private:
  static inline std::atomic<void*> trapped;
  struct sigaction earlier_{};
};

/// Those of this process's buffers, and those through which its ranks see each other's.
std::size_t heap_mappings() {
  const std::string maps = os::read_file("/proc/self/maps").value();
  std::size_t count = 0;
  for (auto at = maps.find("instep-buffers"); at != std::string::npos;
       at = maps.find("instep-buffers", at + 1)) {
    ++count;
  }
  return count;
}

TEST(InPlace, EveryCollectiveUsesThePeersBuffersAndOnlySharedOnes) {
  for (const Operation operation : std::span(collectives).subspan(1)) {
    run_ranks(3, [&](Group& group) {
      for (const Memory memory : {Memory::ordinary, Memory::shared}) {
        Trial::start(group, {.operation = operation, .bytes = 300'000, .memory = memory})->check();
        group.barrier();
        EXPECT_EQ(heap_mappings() > 0, memory == Memory::shared) << static_cast<int>(operation);
        group.barrier();
      }
    });
  }
}

TEST(InPlace, InputsAndOutputsMayBeOneBuffer) {
  run_ranks(3, [](Group& group) {
    Shared<int> whole(3 * many);
    const auto block = [&](int rank) {
      return std::span(whole).subspan(static_cast<std::size_t>(rank) * many, many);
    };
    const auto expect_blocks = [&](auto value_of) {
      for (int rank = 0; rank < 3; ++rank) {
        EXPECT_EQ(std::ranges::count(block(rank), value_of(rank)), many);
      }
    };
    const int me = group.rank();
    std::ranges::fill(block(me), me + 1);
    group.all_gather(block(me), std::span(whole));
    expect_blocks([](int rank) { return rank + 1; });
    group.reduce_scatter(std::span(whole), block(me), Op::sum);
    expect_blocks([&](int rank) { return (rank + 1) * (rank == me ? 3 : 1); });
    // Peers would see these two overwrite their input, so both get a copy.
    for (int rank = 0; rank < 3; ++rank) std::ranges::fill(block(rank), (10 * me) + rank);
    group.all_to_all(std::span(whole), std::span(whole));
    expect_blocks([&](int rank) { return (10 * rank) + me; });
    group.reduce_scatter(std::span(whole), block(0), Op::sum);
    EXPECT_EQ(std::ranges::count(block(0), (30 * me) + 3), many);
  });
}

TEST(InPlace, AMismatchLeavesEveryBufferAsItWas) {
  run_ranks(3, [](Group& group) {
    Shared<int> values(many);
    std::ranges::fill(values, 1);
    const auto part = std::span(values).first(group.rank() == 2 ? many / 2 : many);
    EXPECT_THAT(thrown_by<MismatchError>([&] { group.all_reduce(part, Op::sum); }).ranks(),
                testing::ElementsAre(2));
    EXPECT_EQ(std::ranges::count(values, 1), many);
  });
}

TEST(InPlace, AStoppedPeerThatWakesAfterTheErrorWritesNothing) {
  std::latch peer_ended(1);
  run_ranks(2, [&](Group& group) {
    Shared<int> values(many);
    std::ranges::fill(values, 1);
    if (group.rank() == 1) {
      const Trap trap(&values[many / 2]);  // The start of the slice that this rank reduces.
      group.barrier();
      EXPECT_THROW(group.all_reduce(std::span(values), Op::sum), TimeoutError);
      return peer_ended.count_down();
    }
    group.barrier();
    Trap::time_out(group.all_reduce_async(std::span(values), Op::sum));
    EXPECT_EQ(std::ranges::count(values, 2), many / 2);  // Its own slice has survived.
    std::ranges::fill(values, 5);
    Trap::opened = true;
    peer_ended.wait();
    EXPECT_EQ(std::ranges::count(values, 5), many);
  });
}

TEST(InPlace, AFailedCallTakesBackOnlyItsOwnPartOfABuffer) {
  std::latch peer_ended(1);
  run_ranks(3, [&](Group& group) {
    std::optional<Group> failing = group.subgroup({0, 1});
    std::optional<Group> healthy = group.subgroup({0, 2});
    Shared<int> values(2 * many);
    std::ranges::fill(values, 1);
    // They meet inside a page, which is another one on rank 1.
    const auto front = std::span(values).subspan(group.rank() == 1 ? 0 : 100, many);
    const auto back = std::span(values).subspan(many + 100);
    if (group.rank() == 1) {
      const Trap trap(&values[3 * many / 4]);
      group.barrier();
      EXPECT_THROW(failing.value().all_reduce(front, Op::sum), TimeoutError);
      return peer_ended.count_down();
    }
    group.barrier();
    if (group.rank() == 0) {
      const Work other = healthy.value().all_reduce_async(back, Op::sum);
      Trap::time_out(failing.value().all_reduce_async(front, Op::sum));
      std::ranges::fill(front, 5);
      Trap::opened = true;
      other.wait();
      EXPECT_EQ(std::ranges::count(front, 5), many);
    } else {
      peer_ended.wait();
      healthy.value().all_reduce(back, Op::sum);
    }
    EXPECT_EQ(std::ranges::count(back, 2), back.size());
  });
}

TEST(InPlace, AnOutputMayLieAcrossBlocksOfTheInput) {
  run_ranks(2, [](Group& group) {
    Shared<int> shared(2 * many);
    std::vector<int> ordinary(2 * many);
    for (const std::span<int> whole : {std::span<int>(shared), std::span<int>(ordinary)}) {
      const std::span<int> middle = whole.subspan(many / 2, many);
      std::iota(whole.begin(), whole.end(), 0);
      group.all_gather(middle, whole);
      for (std::size_t i = 0; i < whole.size(); ++i) ASSERT_EQ(whole[i], (many / 2) + (i % many));
      std::iota(whole.begin(), whole.end(), 0);
      group.reduce_scatter(whole, middle, Op::sum);
      const std::size_t first = group.rank() == 0 ? 0 : many;
      for (std::size_t i = 0; i < many; ++i) ASSERT_EQ(middle[i], 2 * (first + i));
    }
  });
}

TEST(InPlace, AStoppedReaderDoesNotSucceedWithWhatTheRootWroteAfterItsError) {
  run_ranks(2, [&](Group& group) {
    Shared<int> values(many);
    if (group.rank() == 1) {
      const Trap trap(values.data());
      group.barrier();
      EXPECT_THROW(group.broadcast(std::span(values), 0), TimeoutError);
      return;
    }
    group.barrier();
    Trap::time_out(group.broadcast_async(std::span(values), 0));
    std::ranges::fill(values, 5);
    Trap::opened = true;
  });
}

TEST(StageWriter, FollowsTheFasterKindOfStoreButNotOneOddTiming) {
  detail::StageWriter writer(kernels::select(""), 2);
  const auto after = [&](int plain, int non_temporal) {
    writer.weigh(std::chrono::nanoseconds(plain), std::chrono::nanoseconds(non_temporal));
    return writer.bypasses_cache();
  };
  const std::array chosen{after(9000, 500), after(200, 500),  after(900, 500),   after(1500, 500),
                          after(1500, 500), after(1500, 500), after(1500, 9000), after(200, 500)};
  EXPECT_THAT(chosen, testing::ElementsAre(false, false, false, false, true, true, true, false));
}

TEST(StageWriter, CopiesTheSameEitherWay) {
  std::vector<std::uint32_t> numbers(10'000);
  std::iota(numbers.begin(), numbers.end(), 1);
  detail::StageWriter writer(kernels::select(""), 2);
  for (std::size_t turn = 0; turn < 70; ++turn) {
    for (int vote = 0; vote < 3; ++vote) writer.weigh(turn % 3 == 0 ? 9us : 1us, 3us);
    const auto from = std::as_bytes(std::span(numbers)).subspan(turn, turn * 501);
    std::vector<std::byte> to(from.size() + 1);
    writer.write(from, to.data());
    EXPECT_TRUE(std::ranges::equal(from, std::span(to).first(from.size())));
    EXPECT_EQ(to.back(), std::byte{0});
  }
}

}  // namespace
}  // namespace instep::test
