// What may happen while a group forms: stray callers, other versions, old keys, and lost ranks.
#include <gmock/gmock.h>

#include <future>
#include <latch>
#include <thread>

#include "bootstrap/peer_info.hpp"
#include "call/wire.hpp"
#include "group/core.hpp"
#include "memory_network.hpp"
#include "memory_store.hpp"
#include "os/tcp_socket.hpp"
#include "ranks.hpp"

namespace instep::test {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::HasSubstr;

/// Each rank is a host of its own.
detail::JoinRequest request_of(int rank, int size = 2) {
  static const MemoryNetwork network;
  return request_for({rank, size}, rank, network);
}

std::future<Group> join_meanwhile(std::shared_ptr<detail::Store> store,
                                  detail::JoinRequest request) {
  return std::async(std::launch::async, [store = std::move(store), request = std::move(request)] {
    return detail::join_by_store(store, request);
  });
}

/// Calls rank 1's control port, with nonsense and with nothing, before rank 0 learns of it.
class StoreWithStrayCallers final : public MemoryStore {
 public:
  void set(const std::string& key, const std::string& value) override {
    const auto info = detail::wire::decode<detail::PeerInfo>(value);
    if (key.ends_with("card/1") && info && info->endpoint.port != 0) {
      port = info->endpoint;
      const detail::Heading hello{.from = {1}, .bytes = 16};
      for (const std::string& noise : {std::string(), std::string(500, '\1'),
                                       detail::wire::encode(hello) + "the wrong token!"}) {
        callers.push_back(os::connect_to(info->endpoint.address, info->endpoint.port));
        while (!noise.empty() && os::write_some(callers.back(), noise) == 0) {
        }
      }
    }
    MemoryStore::set(key, value);
  }

  detail::Endpoint port;
  std::vector<os::Fd> callers;
};

TEST(Joining, StrayCallersAtTheControlPortAreDroppedAndHarmNothing) {
  const auto store = std::make_shared<StoreWithStrayCallers>();
  auto other = join_meanwhile(store, request_of(1));
  const Group group = detail::join_by_store(store, request_of(0));
  const Group theirs = other.get();
  ASSERT_EQ(store->callers.size(), 3);
  // The silent one goes once enough others have come.
  std::vector<os::Fd> crowd(100);
  for (os::Fd& each : crowd) each = os::connect_to(store->port.address, store->port.port);
  for (const os::Fd& caller : store->callers) {
    std::string answer;
    while (os::read_some(caller, answer, 100)) std::this_thread::sleep_for(1ms);
    EXPECT_EQ(answer, "");
  }
  const Work barrier = Group(theirs).barrier_async();
  Group(group).barrier();
}

TEST(Joining, TheFirstProtocolVersionIsRefused) {
  const auto store = std::make_shared<MemoryStore>();
  store->set("instep/0/1/card/1", detail::wire::encode(1));
  const auto error = thrown_by<MismatchError>([&] { detail::join_by_store(store, request_of(0)); });
  EXPECT_THAT(error.what(), HasSubstr("install the same instep on every host"));
  EXPECT_THAT(error.ranks(), ElementsAre(1));
}

TEST(Joining, AnotherSizeIsRefusedOnBothRanks) {
  const auto store = std::make_shared<MemoryStore>();
  auto other = join_meanwhile(store, request_of(1, 3));
  const auto here = thrown_by<MismatchError>([&] { detail::join_by_store(store, request_of(0)); });
  EXPECT_STREQ(here.what(), "rank 1 expects 3 ranks, but rank 0 expects 2");
  EXPECT_STREQ(thrown_by<MismatchError>([&] { other.get(); }).what(), here.what());
}

TEST(Joining, ATimeoutNamesTheLateRankOnAllAndLeavesTheStoreUsable) {
  const auto store = std::make_shared<MemoryStore>();
  for (const int impatient : {0, 1}) {
    auto patient = join_meanwhile(store, request_of(1 - impatient, 3));
    detail::JoinRequest request = request_of(impatient, 3);
    request.join_timeout = 1s;
    EXPECT_THAT(thrown_by<TimeoutError>([&] { detail::join_by_store(store, request); }).ranks(),
                ElementsAre(2));
    EXPECT_THAT(thrown_by<TimeoutError>([&] { patient.get(); }).ranks(), ElementsAre(2));
  }
  // Whoever comes first finds the keys of the attempt before.
  for (const int first : {0, 1, 2}) {
    std::vector<std::future<Group>> groups;
    for (int turn = 0; turn < 3; ++turn) {
      groups.push_back(join_meanwhile(store, request_of((first + turn) % 3, 3)));
      std::this_thread::sleep_for(20ms);
    }
    std::vector<Group> joined;
    joined.reserve(groups.size());
    for (auto& group : groups) joined.push_back(group.get());
    EXPECT_EQ(joined.front().rank(), first);
  }
}

/// Holds back one rank's first write, as a connection does that has not yet recovered from an
/// outage.
class LaggingStore final : public MemoryStore {
 public:
  void set(const std::string& key, const std::string& value) override {
    if (key.ends_with("card/1") && !std::exchange(has_lagged_, true))
      std::this_thread::sleep_for(4s);
    MemoryStore::set(key, value);
  }

 private:
  bool has_lagged_ = false;
};

TEST(Joining, ASlowStoreIsNoDeadlock) {
  const auto store = std::make_shared<LaggingStore>();
  run_ranks(dealt(2, 2), [&](Group& group) {
    detail::JoinRequest request = request_of(group.rank());
    request.parent = group;
    request.parent_ranks = {0, 1};
    request.process_state = detail::Access::core(group).parts().process_state;
    EXPECT_EQ(detail::join_by_store(store, request).size(), 2);
  });
}

class SilentStore final : public detail::Store {
 public:
  void set(const std::string& /*key*/, const std::string& /*value*/) override { answers.wait(); }
  std::optional<std::string> get(const std::string& /*key*/) override { return std::nullopt; }

  std::latch answers{1};
};

TEST(Joining, AStoreThatNeverAnswersEndsAtTheDeadline) {
  const auto store = std::make_shared<SilentStore>();
  detail::JoinRequest request = request_of(1);
  request.join_timeout = 50ms;
  EXPECT_THAT(thrown_by<TimeoutError>([&] { detail::join_by_store(store, request); }).ranks(),
              ElementsAre(0));
  store->answers.count_down();
  while (store.use_count() > 1) std::this_thread::yield();  // The thread that was left behind.
}

TEST(Joining, ARankThatCannotConnectEndsThoseWhoseNetworkWaitsForIt) {
  const auto store = std::make_shared<MemoryStore>();
  const auto connected = std::make_shared<std::latch>(1);
  detail::JoinRequest stuck = request_of(0);
  stuck.open_network = [connected](const auto&) {
    connected->wait();
    return nullptr;
  };
  detail::JoinRequest failing = request_of(1);
  failing.open_network = [](const auto&) -> std::nullptr_t {
    throw std::runtime_error("no cable");
  };
  auto other = join_meanwhile(store, failing);
  const auto error = thrown_by<PeerLostError>(
      [&] { detail::join_by_store(store, std::exchange(stuck, failing)); });
  EXPECT_THAT(error.what(), HasSubstr("rank 1 failed in the set-up: no cable"));
  EXPECT_STREQ(thrown_by<std::runtime_error>([&] { other.get(); }).what(), "no cable");
  connected->count_down();
  while (connected.use_count() > 1) std::this_thread::yield();  // The thread that was left behind.
}

TEST(Joining, PreparingCountsAgainstNoDeadline) {
  const auto store = std::make_shared<MemoryStore>();
  detail::JoinRequest slow = request_of(1);
  slow.prepare = [](bool) { std::this_thread::sleep_for(1500ms); };
  auto other = join_meanwhile(store, slow);
  detail::JoinRequest request = request_of(0);
  request.join_timeout = 1s;
  const Group group = detail::join_by_store(store, request);
  EXPECT_EQ(group.size(), other.get().size());
}

}  // namespace
}  // namespace instep::test
