// Transfers between hosts that stall or fail while every rank lives.
#include <gmock/gmock.h>

#include <latch>
#include <numeric>
#include <thread>

#include "instep/detail/access.hpp"
#include "memory_network.hpp"
#include "ranks.hpp"

namespace instep::test {
namespace {

using namespace std::chrono_literals;
using detail::Access;
using testing::ElementsAre;
using testing::HasSubstr;
using Stage = MemoryNetwork::Stage;
using Data = std::vector<int>;

constexpr std::size_t chunk_bytes = 32'768;
/// Five chunks: more than are in flight.
constexpr std::size_t count = 5 * chunk_bytes / sizeof(int);
/// Longer than any wait that ends by itself, so that a hang shows as a TimeoutError.
constexpr Timeout hang = 15s;

/// A broadcast goes from rank 0.
enum class Traffic : std::uint8_t { all_reduce, broadcast };

struct Scenario {
  int hosts;
  Traffic traffic;
  Stage stage = Stage::finish;
  int nth = 0;

  friend std::ostream& operator<<(std::ostream& stream, const Scenario& scenario) {
    return stream << (scenario.traffic == Traffic::broadcast ? "broadcast" : "all_reduce") << "_on_"
                  << scenario.hosts << "_hosts";
  }
};

Data input_of(int rank) {
  Data data(count);
  std::iota(data.begin(), data.end(), 1'000'000 * (rank + 1));
  return data;
}

/// Every host has one rank, and the first has a second, which never uses the network itself.
class NetworkFaults : public testing::TestWithParam<Scenario> {
 protected:
  NetworkFaults() {
    for (int rank = 0; rank < size; ++rank) buffers.push_back(input_of(rank));
  }

  Data& buffer(int rank) { return buffers.at(static_cast<std::size_t>(rank)); }

  detail::Call call(const Group& group, Timeout timeout = hang) {
    const std::span data(buffer(group.rank()));
    const CallOptions options = CallOptions().with_timeout(timeout);
    return GetParam().traffic == Traffic::broadcast
               ? detail::broadcast_call(data, 0, options)
               : detail::all_reduce_call(data, Op::sum, options);
  }

  /// Returns once all are in the call and the fault has struck it. Nothing waits for the Work.
  Work start_until_fault(const Group& group) {
    Work work = Access::start(group, call(group), nullptr);
    network.await_fault();
    started.arrive_and_wait();
    return work;
  }

  void run(const std::function<void(Group&)>& body) {
    run_ranks(dealt(size, GetParam().hosts), network, body);
  }

  /// Ends the stalled call by a timeout of rank 0's, and notes what the buffer holds then.
  void time_out(const Group& group) {
    const Work work = start_until_fault(group);
    const auto error = thrown_by<TimeoutError>([&] { work.wait(group.rank() == 0 ? 10ms : hang); });
    EXPECT_THAT(error.what(), HasSubstr("while rank 0 waited for "));
    at_error.at(static_cast<std::size_t>(group.rank())) = buffer(group.rank());
  }

  void expect_no_write_since_error() {
    for (int rank = 0; rank < size; ++rank) {
      EXPECT_TRUE(buffer(rank) == at_error.at(static_cast<std::size_t>(rank))) << "rank " << rank;
    }
  }

  void expect_right_results() {
    Data right = input_of(0);
    for (int rank = 1; GetParam().traffic == Traffic::all_reduce && rank < size; ++rank) {
      std::ranges::transform(right, input_of(rank), right.begin(), std::plus());
    }
    for (int rank = 0; rank < size; ++rank) EXPECT_TRUE(buffer(rank) == right) << "rank " << rank;
  }

  const Setting small_chunks{"INSTEP_CHUNK_BYTES", std::to_string(chunk_bytes)};
  const int size = GetParam().hosts + 1;
  std::vector<Data> buffers;
  std::vector<Data> at_error = std::vector<Data>(static_cast<std::size_t>(size));
  std::latch started{size};
  MemoryNetwork network;
};

class StalledTransfer : public NetworkFaults {};

INSTANTIATE_TEST_SUITE_P(
    Network, StalledTransfer,
    testing::Values(Scenario{.hosts = 2, .traffic = Traffic::all_reduce},
                    Scenario{.hosts = 3, .traffic = Traffic::all_reduce, .nth = 2},
                    Scenario{.hosts = 2, .traffic = Traffic::broadcast, .nth = 1},
                    Scenario{.hosts = 3, .traffic = Traffic::broadcast, .nth = 4}),
    testing::PrintToStringParamName());

TEST_P(StalledTransfer, KeepsEveryRankInTheCallUntilItLands) {
  network.stall(GetParam().nth);
  std::latch looked(size);
  run([&](Group& group) {
    const Work work = start_until_fault(group);
    std::this_thread::sleep_for(20ms);
    EXPECT_FALSE(work.done());
    looked.arrive_and_wait();
    if (group.rank() == 0) network.release();
    work.wait();
  });
  expect_right_results();
}

TEST_P(StalledTransfer, EndsAtTheCallsTimeout) {
  network.stall(GetParam().nth);
  run([&](Group& group) {
    const auto error = thrown_by<TimeoutError>([&] { Access::run(group, call(group, 200ms)); });
    EXPECT_THAT(error.what(), HasSubstr("the timeout of 0.2 s ran out"));
    EXPECT_THROW(group.barrier(), TimeoutError);
  });
}

TEST_P(StalledTransfer, WritesNoBufferWhenItLandsAfterAnError) {
  network.stall(GetParam().nth);
  std::latch raised(size);
  std::latch landed(size);
  run([&](Group& group) {
    time_out(group);
    raised.arrive_and_wait();
    if (group.rank() == 0) {
      EXPECT_GE(network.release(), 1);
    }
    landed.arrive_and_wait();
    std::this_thread::sleep_for(50ms);  // Time for instep's threads to see it.
  });
  expect_no_write_since_error();
}

TEST_P(StalledTransfer, OutlivesItsGroupAndThenWritesNoBuffer) {
  network.stall(GetParam().nth);
  run([&](Group& group) { time_out(group); });
  EXPECT_GE(network.release(), 1);
  expect_no_write_since_error();
}

TEST_P(StalledTransfer, EndsWhenARankAbortsAndNamesIt) {
  network.stall(GetParam().nth);
  const int culprit = size - 1;
  run([&](Group& group) {
    const Work work = start_until_fault(group);
    if (group.rank() == culprit) Access::abort(group);
    const auto error = thrown_by<PeerLostError>([&] { work.wait(); });
    EXPECT_THAT(error.ranks(), ElementsAre(culprit));
    EXPECT_THAT(error.what(), HasSubstr("rank " + std::to_string(culprit) + " aborted the group"));
  });
  EXPECT_GE(network.release(), 1);
}

TEST_P(StalledTransfer, EndsWhenARankLeavesAndNamesIt) {
  network.stall(GetParam().nth);
  const int culprit = 1;
  run([&](Group& group) {
    if (group.rank() == culprit) {
      // Without an exception, a rank would finish its collectives before it left.
      thrown_by<std::range_error>([&] {
        const Group last_handle = std::move(group);
        const Work work = start_until_fault(last_handle);
        throw std::range_error("the user's own fault");
      });
      return;
    }
    const Work work = start_until_fault(group);
    const auto error = thrown_by<PeerLostError>([&] { work.wait(); });
    EXPECT_THAT(error.ranks(), ElementsAre(culprit));
    EXPECT_THAT(error.what(), HasSubstr("ended with an uncaught C++ exception"));
  });
  EXPECT_GE(network.release(), 1);
}

class LentTransfer : public NetworkFaults {};

// A first call takes ten transfers. The later ones bring terms, or reduced shares.
INSTANTIATE_TEST_SUITE_P(
    Network, LentTransfer,
    testing::Values(Scenario{.hosts = 2, .traffic = Traffic::all_reduce, .nth = 10},
                    Scenario{.hosts = 3, .traffic = Traffic::all_reduce, .nth = 13}),
    testing::PrintToStringParamName());

TEST_P(LentTransfer, IsStoppedBeforeTheErrorComes) {
  network.stall(GetParam().nth);
  run([&](Group& group) {
    Access::run(group, call(group));
    time_out(group);
  });
  EXPECT_EQ(network.release(), 0);
  expect_no_write_since_error();
}

class FailedTransfer : public NetworkFaults {
 protected:
  FailedTransfer() { network.fail(GetParam().nth, 1, GetParam().stage); }
};

// Few, since each waits a while for word of a lost rank.
INSTANTIATE_TEST_SUITE_P(
    Network, FailedTransfer,
    testing::Values(Scenario{.hosts = 2, .traffic = Traffic::broadcast, .stage = Stage::start},
                    Scenario{.hosts = 3, .traffic = Traffic::all_reduce, .nth = 3}),
    testing::PrintToStringParamName());

TEST_P(FailedTransfer, EndsOnEveryRank) {
  run([&](Group& group) {
    const auto error = thrown_by<Error>([&] { Access::run(group, call(group)); });
    EXPECT_THAT(error.what(), HasSubstr(MemoryNetwork::failure_text));
    at_error.at(static_cast<std::size_t>(group.rank())) = buffer(group.rank());
  });
  expect_no_write_since_error();
}

TEST_P(FailedTransfer, NamesAPeerThatGoesSoonAfter) {
  const int culprit = 0;
  run([&](Group& group) {
    const Work work = start_until_fault(group);
    if (group.rank() == culprit) Access::abort(group);
    EXPECT_THAT(thrown_by<PeerLostError>([&] { work.wait(); }).ranks(), ElementsAre(culprit));
  });
}

}  // namespace
}  // namespace instep::test
