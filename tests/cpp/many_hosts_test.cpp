// Many hosts of one rank each: what a call costs, and faults wherever they sit.
#include <gmock/gmock.h>
#include <sys/resource.h>

#include <atomic>
#include <bit>
#include <iostream>
#include <latch>
#include <numeric>
#include <random>
#include <set>

#include "cluster/channel.hpp"
#include "cluster/relay.hpp"
#include "diagnosis/patience.hpp"
#include "group/core.hpp"
#include "memory_network.hpp"
#include "memory_store.hpp"
#include "ranks.hpp"

namespace instep::test {
namespace {

using detail::Topic;
using testing::Each;
using testing::HasSubstr;

std::shared_ptr<detail::Channel> channel_of(const Group& group) {
  return detail::Channel::of(detail::Access::core(group).parts().process_state->process(), {});
}

class ManyHosts : public testing::TestWithParam<int> {
 protected:
  ManyHosts() {
    rlimit limit{};
    ::getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = limit.rlim_max;  // One process holds both ends of every connection.
    ::setrlimit(RLIMIT_NOFILE, &limit);
    has_descriptors = std::cmp_greater(limit.rlim_max, 56 * hosts);
  }

  void SetUp() override {
    if (!has_descriptors) GTEST_SKIP() << "ulimit -n is too low";
  }

  int any_host() { return std::uniform_int_distribution(0, hosts - 1)(random); }

  const int hosts = GetParam();
  const int log2_hosts = static_cast<int>(std::bit_width(static_cast<unsigned>(hosts - 1)));
  bool has_descriptors;
  std::mt19937 random{static_cast<unsigned>(hosts)};
};

INSTANTIATE_TEST_SUITE_P(Some, ManyHosts, testing::Values(7, 21));
INSTANTIATE_TEST_SUITE_P(Huge, ManyHosts, testing::Values(256));

/// One rank's view of a store. Only that rank's thread uses it, until the rank has joined.
class CountingStore final : public detail::Store {
 public:
  explicit CountingStore(std::shared_ptr<detail::Store> store) : store_(std::move(store)) {}

  void set(const std::string& key, const std::string& value) override {
    note(key);
    store_->set(key, value);
  }

  std::optional<std::string> get(const std::string& key) override {
    note(key);
    return store_->get(key);
  }

  std::set<std::string> keys;
  std::size_t operations = 0;

 private:
  void note(const std::string& key) {
    keys.insert(key);
    ++operations;
  }

  std::shared_ptr<detail::Store> store_;
};

TEST_P(ManyHosts, OnlyRankZeroReadsEveryRanksKeyInJoining) {
  const MemoryNetwork network;
  const auto store = std::make_shared<MemoryStore>();
  std::atomic<std::size_t> operations = 0;  // Relaxed: it only counts.
  const auto rank_main = [&](int rank) {
    const auto view = std::make_shared<CountingStore>(store);
    EXPECT_EQ(detail::join_by_store(view, request_for({rank, hosts}, rank, network)).size(), hosts);
    EXPECT_EQ(view->keys.size(), rank == 0 ? hosts : 2);
    operations.fetch_add(view->operations, std::memory_order_relaxed);
  };
  std::vector<std::jthread> threads;
  threads.reserve(static_cast<std::size_t>(hosts));
  for (int rank = 0; rank < hosts; ++rank) threads.emplace_back(rank_main, rank);
  threads.clear();
  // Ranks look again while they wait, so this count moves with the timing.
  std::cout << "store operations: " << operations.load(std::memory_order_relaxed) << "\n";
}

TEST_P(ManyHosts, SumsTakeLogarithmicHopsAndConnections) {
  std::mutex mutex;
  std::map<std::string, std::uint64_t> most;
  run_ranks(dealt(hosts, hosts), [&](Group& group) {
    const auto note = [&](const std::string& what, std::uint64_t count) {
      const std::scoped_lock lock(mutex);
      most[what] = std::max(most[what], count);
    };
    const auto count_hops = [&](const std::string& what, const auto& call) {
      const std::uint64_t before = channel_of(group)->traffic().frames_sent[Topic::hop];
      call();
      note(what, channel_of(group)->traffic().frames_sent[Topic::hop] - before);
    };
    count_hops("barrier", [&] { group.barrier(); });
    for (const auto& [what, count] : {std::pair("small sum", 3), {"large sum", 20'000}}) {
      std::vector data(static_cast<std::size_t>(count), group.rank());
      count_hops(what, [&] { group.all_reduce(std::span(data), Op::sum); });
      EXPECT_THAT(data, Each(hosts * (hosts - 1) / 2));
    }
    const float own = 1.0F / static_cast<float>(group.rank() + 1);
    std::vector<float> sums(static_cast<std::size_t>(hosts));
    float sum = own;
    group.all_reduce(std::span(&sum, 1), Op::sum);
    count_hops("small gather", [&] { group.all_gather(std::span(&sum, 1), std::span(sums)); });
    EXPECT_THAT(sums, Each(sum));
    note("connections", channel_of(group)->traffic().connections);
    group.barrier();  // So that nobody counts while the others leave.
  });
  for (const auto& [what, count] : most) std::cout << what << ": " << count << "\n";
  EXPECT_EQ(most["barrier"], log2_hosts);
  for (const char* what : {"small sum", "large sum", "small gather"}) {
    EXPECT_EQ(most[what], 2 * log2_hosts) << what;
  }
  EXPECT_LE(most["connections"], 6 * log2_hosts);
}

TEST_P(ManyHosts, AMismatchAnywhereReachesAllBeforeAnyData) {
  const int odd = any_host();
  run_ranks(dealt(hosts, hosts), [&](Group& group) {
    std::vector data(group.rank() == odd ? 4U : 3U, 1);
    const auto error =
        thrown_by<MismatchError>([&] { group.all_reduce(std::span(data), Op::sum); });
    EXPECT_THAT(error.what(), testing::AllOf(HasSubstr("int32[3]"), HasSubstr("int32[4]")));
    EXPECT_THAT(data, Each(1));
  });
}

TEST_P(ManyHosts, KillsAtRandomPlacesAreNamedOnAllOthers) {
  for (const int kills : {1, 3}) {
    std::set<int> killed;
    while (std::ssize(killed) < kills) killed.insert(any_host());
    std::latch joined(hosts);
    std::latch raised(hosts - kills);
    run_ranks(dealt(hosts, hosts), [&](Group& group) {
      joined.arrive_and_wait();
      if (killed.contains(group.rank())) {
        channel_of(group)->stop();
        return raised.wait();
      }
      std::vector<int> named;
      EXPECT_NO_THROW(named = thrown_by<PeerLostError>([&] { group.barrier(); }).ranks());
      EXPECT_THAT(named,
                  testing::AllOf(testing::Not(testing::IsEmpty()), testing::IsSubsetOf(killed)));
      raised.count_down();
    });
  }
}

TEST_P(ManyHosts, TheLastTwoFindEachOtherAndAllWhoHaveLeft) {
  const int first = any_host();
  const int second = (first + 3) % hosts;  // No neighbour of the first.
  run_ranks(dealt(hosts, hosts), [&](Group& group) {
    if (group.rank() != first && group.rank() != second) return;
    int value = group.rank();
    for (int rank = 0; rank < hosts; ++rank) {
      if (rank == first || rank == second) continue;
      EXPECT_THROW(group.receive(std::span(&value, 1), rank), PeerLostError);
    }
    if (group.rank() == second) return group.send(std::span(&value, 1), first);
    EXPECT_EQ(group.receive(std::span(&value, 1), any_source), second);
    EXPECT_THROW(group.receive(std::span(&value, 1), any_source), PeerLostError);
  });
}

TEST(Relay, CountsARankGoneOnlyOnceItsLastFramesCouldBeRead) {
  run_ranks(dealt(3, 3), [](Group& group) {
    const detail::Seconds host_timeout(60);
    detail::Inbox inbox(std::make_shared<detail::Channel>(host_timeout), 1, group.size());
    const detail::Contact contact{inbox.channel().listen_on("127.0.0.1"), inbox.id(), {}};
    detail::Relay relay(detail::Access::core(group).group_state(), inbox, {3, contact},
                        host_timeout);
    const int leaver = (group.rank() + 1) % 3;
    const detail::Instant read_at = detail::Instant::clock::now();
    relay.on_closed(leaver);
    std::this_thread::sleep_for(2 * detail::patience::for_last_frames);  // As on a busy host.
    relay.on_news((group.rank() + 2) % 3, {});
    relay.on_alarm(read_at);
    EXPECT_EQ(relay.departure(leaver), std::nullopt);
    relay.on_alarm(detail::Instant::clock::now());
    EXPECT_EQ(relay.departure(leaver), "has left the group");
  });
}

TEST(Groups, ShareTheirConnectionsAndNetworksAlsoWhenUsedInAnyOrder) {
  constexpr int hosts = 3;
  constexpr int count = 12;
  const MemoryNetwork network;
  std::vector<std::shared_ptr<MemoryStore>> stores(count);
  std::ranges::generate(stores, std::make_shared<MemoryStore>);
  std::vector<std::jthread> threads;
  const auto rank_main = [&](int rank) {
    const detail::JoinRequest request = request_for({rank, hosts}, rank, network);
    std::vector<Group> groups;
    groups.reserve(count);
    for (const auto& store : stores) groups.push_back(detail::join_by_store(store, request));
    std::vector data(count, std::vector(50'000, 1));
    for (std::size_t at = 0; at < count; ++at) groups[at].all_reduce(std::span(data[at]), Op::sum);
    EXPECT_EQ(network.opened(), hosts * count);  // Each was tried once, and none made since.
    groups[0].barrier();
    EXPECT_EQ(network.still_open(), hosts);
    EXPECT_LT(channel_of(groups[0])->traffic().connections, count);
    groups[0].barrier();

    std::vector<Work> works;
    for (std::size_t turn = 0; turn < count; ++turn) {
      const std::size_t at = (turn + (5 * static_cast<std::size_t>(rank))) % count;
      works.push_back(groups[at].all_reduce_async(std::span(data[at]), Op::sum));
    }
    for (const Work& work : works) work.wait();
    EXPECT_THAT(data, Each(Each(hosts * hosts)));
  };
  threads.reserve(hosts);
  for (int rank = 0; rank < hosts; ++rank) threads.emplace_back(rank_main, rank);
  threads.clear();
  EXPECT_EQ(network.still_open(), 0);
}

}  // namespace
}  // namespace instep::test
