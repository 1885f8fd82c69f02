#include <gmock/gmock.h>

#include <atomic>
#include <deque>
#include <thread>

#include "coordination/agree.hpp"
#include "coordination/counter.hpp"
#include "coordination/stream.hpp"
#include "ranks.hpp"

namespace instep::test {
namespace {

using detail::Sizes;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

CallOptions label() { return CallOptions().with_label("work()"); }

TEST(Agree, SharesSizesOrTheFirstFailure) {
  for (const int hosts : {1, 2}) {
    run_ranks(dealt(3, hosts), [](Group& group) {
      const auto rank = static_cast<std::uint64_t>(group.rank());
      const auto work = [&] {
        if (rank > 0) throw std::range_error("no disk " + std::to_string(rank));
      };
      const auto fail = [&] { detail::agree(group, detail::attempt(work), "", {}, label()); };
      if (rank > 0) {
        EXPECT_THAT(thrown_by<std::range_error>(fail).what(), HasSubstr(std::to_string(rank)));
      } else {
        const auto error = thrown_by<RemoteError>(fail);
        EXPECT_STREQ(error.what(), "rank 1 failed in work() (and so did rank 2): no disk 1");
        EXPECT_THAT(error.ranks(), ElementsAre(1, 2));
      }
      EXPECT_THAT(detail::agree(group, {}, "k=1", {rank, 7}, label()),
                  ElementsAre(Sizes{0, 7}, Sizes{1, 7}, Sizes{2, 7}));
    });
  }
}

TEST(Agree, NamesTermsThatDiffer) {
  run_ranks(3, [](Group& group) {
    const auto error = thrown_by<MismatchError>(
        [&] { detail::agree(group, {}, group.rank() == 1 ? "k=2" : "k=1", {}, label()); });
    EXPECT_THAT(error.what(), HasSubstr("work(k=2)"));
    EXPECT_THAT(error.ranks(), ElementsAre(1));
  });
}

thread_local bool out_of_memory = false;

/// Plain data that cannot be made on a thread that is out of memory.
struct Scarce {
  Scarce() {
    if (out_of_memory) throw std::bad_alloc();
  }
  std::int64_t value = 1;
};

TEST(Agree, AResultThatDoesNotFitLeavesTheGroupUsable) {
  run_ranks(2, [](Group& group) {
    const std::vector<Scarce> rows(10'000);
    const auto expect_shared = [&](auto call) {
      out_of_memory = group.rank() == 0;
      if (out_of_memory) {
        EXPECT_THROW(call(), std::bad_alloc);
      } else {
        EXPECT_THAT(thrown_by<RemoteError>(call).ranks(), ElementsAre(0));
      }
      out_of_memory = false;
      call();
    };
    expect_shared([&] { group.gather(std::span(rows), 0); });
    expect_shared([&] { group.all_gather(std::span(rows)); });
    expect_shared([&] { gather_rows(group, std::span(rows)); });
  });
}

TEST(Counter, KeepsItsValueWhileOthersComeAndGo) {
  for (const int hosts : {1, 2}) {
    std::vector<std::atomic<int>> taken(50);
    constexpr int queues = 70;
    run_ranks(dealt(3, hosts), [&](Group& group) {
      detail::Counter lasting(group, 0, {});
      for (int nth = 0; nth < queues; ++nth) {
        detail::WorkQueue queue(group, std::ssize(taken), nth % group.size(), {});
        while (const auto item = queue.next()) ++taken[static_cast<std::size_t>(*item)];
        lasting.add(1);
      }
      group.barrier();
      EXPECT_EQ(lasting.add(0), queues * group.size());
      group.barrier();
    });
    EXPECT_THAT(std::vector<int>(taken.begin(), taken.end()), Each(queues));
  }
}

TEST(Counter, IsRefusedEverywhereWhileOneRankHoldsAllSlots) {
  run_ranks(2, [](Group& group) {
    std::deque<detail::Counter> held;
    const auto hoard = [&] {
      while (true) {
        held.emplace_back(group, 0, label()).add(1);
        if (group.rank() == 0) held.clear();
      }
    };
    EXPECT_THAT(thrown_by<std::length_error>(hoard).what(), HasSubstr("work() needs a counter"));
    held.clear();
    EXPECT_EQ(detail::Counter(group, 0, label()).add(0), 0);
  });
}

TEST(FailureWatch, SeesAnotherRanksReport) {
  run_ranks(dealt(3, 2), [](Group& group) {
    detail::FailureWatch watch(group, label());
    EXPECT_FALSE(watch.another_failed());
    group.barrier();
    if (group.rank() == 1) watch.report();
    while (!watch.another_failed()) std::this_thread::yield();
    group.barrier();
  });
}

TEST(Stream, KeepsOrderHoldsASenderBackAndLeavesNothingBehind) {
  for (const int hosts : {1, 2}) {
    std::atomic<int> sent = 0;
    run_ranks(dealt(2, hosts), [&](Group& group) {
      const detail::StreamChannel channel{group, 0, 1, 2, 3, label()};
      const auto data_of = [](int item) {
        const std::size_t count = item == 5 ? 1'500'000 : static_cast<std::size_t>(item % 3);
        return std::vector<int>(count, item);
      };
      if (group.rank() == 1) {
        detail::StreamSender sender(channel);
        for (; sender.wait_for_room(); ++sent) {
          const auto data = data_of(sent);
          sender.send(std::to_string(sent), std::as_bytes(std::span(data)));
        }
        sender.finish(false);
      } else {
        detail::StreamReceiver receiver(channel);
        for (int item = 0; item < 700; ++item) {
          EXPECT_EQ(receiver.poll(true).value().label, std::to_string(item));
          EXPECT_LE(sent, item + 512);
          std::vector<int> data(data_of(item).size(), -1);
          receiver.take(1, std::as_writable_bytes(std::span(data)));
          EXPECT_EQ(data, data_of(item));
        }
        receiver.close();
      }
      // On the same tags, anything left over would be taken for these.
      for (const std::int64_t tag : {1, 2, 3}) {
        double value = group.rank();
        group.send(std::span(&value, 1), 1 - group.rank(), tag);
        group.receive(std::span(&value, 1), 1 - group.rank(), tag);
        EXPECT_EQ(value, 1 - group.rank());
      }
    });
  }
}

}  // namespace
}  // namespace instep::test
