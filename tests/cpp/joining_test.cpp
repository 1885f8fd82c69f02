// What may turn up while a group forms: strangers at the control port, and other versions.
#include <gmock/gmock.h>

#include <thread>

#include "bootstrap/join.hpp"
#include "call/wire.hpp"
#include "memory_store.hpp"
#include "os/tcp_socket.hpp"
#include "ranks.hpp"

namespace instep::test {
namespace {

Group join_as(detail::Store& store, int rank) {
  detail::JoinRequest request{.position = {rank, 2},
                              .process_state = std::make_shared<detail::ProcessState>()};
  request.settings.host = std::to_string(rank);
  return detail::join_by_store(store, request);
}

/// Calls rank 0's control port, with nonsense and with nothing, just before rank 1 can.
class StoreWithStrangers final : public MemoryStore {
 public:
  void set(const std::string& key, const std::string& value) override {
    if (key == "listing/0") {
      std::string_view listing = value;
      std::string address;
      int port = 0;
      ASSERT_TRUE(detail::wire::take(listing, address) && detail::wire::take(listing, port));
      for (std::string noise :
           {std::string(), std::string("GET / HTTP/1.0\r\n\r\n"), std::string(500, '\1')}) {
        strangers.push_back(os::connect_to(address, port));
        while (!noise.empty()) ASSERT_TRUE(os::write_some(strangers.back(), noise));
      }
    }
    MemoryStore::set(key, value);
  }

  std::vector<os::Fd> strangers;
};

TEST(Joining, StrangersAtTheControlPortAreDroppedAndHarmNothing) {
  StoreWithStrangers store;
  const std::jthread other([&] { join_as(store, 1).barrier(); });
  join_as(store, 0).barrier();
  ASSERT_EQ(store.strangers.size(), 3);
  for (const os::Fd& stranger : store.strangers) {
    std::string answer;
    EXPECT_FALSE(os::read_some(stranger, answer, 100));
    EXPECT_EQ(answer, "");
  }
}

TEST(Joining, AnotherProtocolVersionIsRefused) {
  MemoryStore store;
  store.set("info/1", detail::wire::encode(detail::protocol_version + 1));
  const auto error = thrown_by<MismatchError>([&] { join_as(store, 0); });
  EXPECT_THAT(error.what(), testing::HasSubstr("install the same instep on every host"));
  EXPECT_THAT(error.ranks(), testing::ElementsAre(1));
}

}  // namespace
}  // namespace instep::test
