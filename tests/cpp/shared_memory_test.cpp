// Shared buffers as memory: their contents, their return to the system, forks, and the pool.
#include <gmock/gmock.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <random>

#include "host/shared_pool.hpp"
#include "os/cgroup.hpp"
#include "os/shared_heap.hpp"
#include "ranks.hpp"

namespace instep::test {
namespace {

constexpr std::size_t mebibyte = std::size_t{1} << 20U;

static_assert(std::ranges::contiguous_range<Shared<float>>);
static_assert(!std::is_copy_constructible_v<Shared<float>>);

class SharedMemory : public testing::Test {
 protected:
  /// The memory that the heap's file takes.
  [[nodiscard]] std::size_t held() const {
    struct stat facts{};
    ::fstat(heap->file().get(), &facts);
    return static_cast<std::size_t>(facts.st_blocks) * 512;
  }

  /// Forks a child that waits until `meanwhile` has run here. Returns what `check` says there.
  template <class Meanwhile, class Check>
  static bool child_finds(Meanwhile meanwhile, Check check) {
    std::array<int, 2> ends{};
    if (::pipe(ends.data()) != 0) os::fail("open a pipe");
    const pid_t child = ::fork();
    if (child == 0) {
      ::close(ends[1]);
      char none = 0;
      ::_exit(::read(ends[0], &none, 1) == 0 && check() ? 0 : 1);
    }
    meanwhile();
    for (const int end : ends) ::close(end);
    int status = -1;
    ::waitpid(child, &status, 0);
    return status == 0;
  }

  template <class T>
  static bool holds_only(const Shared<T>& values, int value) {
    return std::ranges::all_of(values, [&](T each) { return each == value; });
  }

  const std::shared_ptr<os::SharedHeap> heap = os::SharedHeap::of_this_process();
};

TEST_F(SharedMemory, BuffersStartZeroedAndNeverOverlapWhateverWasFreedBefore) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the same on every run.
  std::array<Shared<int>, 12> live;
  for (int turn = 0; turn < 300; ++turn) {
    const std::size_t place = random() % live.size();
    ASSERT_TRUE(holds_only(live[place], static_cast<int>(place) + 1));
    live[place] = Shared<int>(random() % 9000);
    ASSERT_TRUE(holds_only(live[place], 0));
    std::ranges::fill(live[place], static_cast<int>(place) + 1);
  }
}

TEST_F(SharedMemory, AMoveKeepsTheAddressAndLeavesNothing) {
  Shared<int> first(5);
  const int* const address = first.data();
  const Shared<int> second = std::move(first);
  EXPECT_EQ(second.data(), address);
  EXPECT_TRUE(first.empty());  // NOLINT(bugprone-use-after-move)
  EXPECT_TRUE(std::span(second).size() == 5 && Shared<int>(0).empty());
}

TEST_F(SharedMemory, PagesAreTakenAtOnceAndGoBackThoughPeersMapThem) {
  run_ranks(2, [&](Group& group) {
    {
      Shared<char> bytes(8 * mebibyte);
      group.barrier();
      EXPECT_EQ(held(), 16 * mebibyte);
      group.all_reduce(std::span(bytes), Op::max);
    }
    group.barrier();
    EXPECT_EQ(held(), 0);
  });
}

TEST_F(SharedMemory, TooMuchIsAnExceptionAndTakesNothing) {
  EXPECT_THROW(Shared<double>(SIZE_MAX / 4), std::bad_alloc);
  EXPECT_THROW(Shared<char>(SIZE_MAX - 5), std::bad_alloc);
  EXPECT_THROW(Shared<char>(4 * os::available_memory()), std::bad_alloc);
  EXPECT_EQ(held(), 0);
  const Shared<std::byte> first(1);
  EXPECT_EQ(heap->offset_of(first), 0);
}

TEST_F(SharedMemory, ALimitOnFileSizesIsAnExceptionTooAndThePoolDoesWithout) {
  const auto under_limit = [] {
    const rlimit limit{mebibyte, mebibyte};
    ::setrlimit(RLIMIT_FSIZE, &limit);
    const auto ordinary = detail::SharedPool().take(2 * mebibyte);
    std::fill_n(ordinary.get(), 2 * mebibyte, std::byte{1});
    try {
      return Shared<char>(2 * mebibyte).empty();
    } catch (const std::bad_alloc& error) {
      return std::string_view(error.what()).ends_with("2097152 bytes of shared memory");
    }
  };
  EXPECT_TRUE(child_finds([] {}, under_limit));
}

TEST_F(SharedMemory, AForkedChildReadsWritesAndFreesWithoutTouchingItsParent) {
  Shared<int> values(mebibyte);
  std::ranges::fill(values, 7);
  const auto use_it = [&] {
    const bool saw_them = holds_only(values, 7);
    std::ranges::fill(values, 8);
    const bool changed_them = holds_only(values, 8);
    values = Shared<int>(mebibyte);
    const bool has_fresh_ones = holds_only(values, 0);
    std::ranges::fill(values, 9);
    return saw_them && changed_them && has_fresh_ones;
  };
  EXPECT_TRUE(child_finds([] {}, use_it));
  EXPECT_TRUE(holds_only(values, 7));
  EXPECT_EQ(held(), 4 * mebibyte);
}

TEST_F(SharedMemory, AChildKeepsTheValuesOfABufferThatItsParentFrees) {
  Shared<char> values(mebibyte);
  std::ranges::fill(values, 7);
  const auto replace = [&] {
    values = {};
    values = Shared<char>(mebibyte);
    std::ranges::fill(values, 8);
  };
  EXPECT_TRUE(child_finds(replace, [&] { return holds_only(values, 7); }));
  values = {};
  EXPECT_EQ(held(), 0);
}

TEST_F(SharedMemory, APoolKeepsOnlySizesThatRecurAndGoesBackWhole) {
  std::optional<detail::SharedPool> pool(std::in_place);
  std::ignore = pool->take(mebibyte);
  EXPECT_EQ(held(), 0);
  *pool->take(mebibyte) = std::byte{5};
  EXPECT_EQ(held(), mebibyte);
  auto kept = pool->take(mebibyte);
  EXPECT_EQ(*kept, std::byte{5});
  EXPECT_NE(pool->take(mebibyte), kept);
  pool.reset();
  EXPECT_EQ(held(), mebibyte);
  kept.reset();
  EXPECT_EQ(held(), 0);
}

TEST_F(SharedMemory, APoolDoesNotGrowWithTheNumberOfSizes) {
  const detail::SharedPool pool;
  for (std::size_t turn = 0; turn < 60; ++turn) std::ignore = pool.take(mebibyte - (turn / 2));
  EXPECT_EQ(held(), 2 * mebibyte);
}

}  // namespace
}  // namespace instep::test
