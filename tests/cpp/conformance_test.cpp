// What every engine must do, on one host and across several.
#include <gmock/gmock.h>

#include <complex>
#include <numeric>
#include <thread>

#include "model.hpp"
#include "ranks.hpp"

namespace instep::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

class Conformance : public testing::TestWithParam<Placement> {
 protected:
  static void run(const std::function<void(Group&)>& body) { run_ranks(GetParam(), body); }

  static void try_all(const std::vector<std::size_t>& sizes, Memory memory = Memory::ordinary) {
    const bool one_host = std::ranges::max(GetParam()) == 0;
    run([&](Group& group) {
      int turn = 0;
      for (const std::size_t bytes : sizes) {
        for (const Operation operation : collectives) {
          for (const bool uneven : {false, true}) {
            ++turn;
            Trial::start(group, {.operation = operation,
                                 .root = turn / 2,
                                 .bytes = bytes,
                                 .uneven = uneven,
                                 .asynchronous = turn % 5 == 0,
                                 .rounds = one_host,
                                 .memory = memory,
                                 .seed = static_cast<std::uint64_t>(turn)})
                ->check();
          }
        }
      }
    });
  }
};

INSTANTIATE_TEST_SUITE_P(Engines, Conformance,
                         testing::Values(Placement{0}, Placement{0, 0}, Placement{0, 0, 0},
                                         Placement{0, 1}, Placement{0, 1, 0},
                                         Placement{2, 0, 0, 1, 2}),
                         [](const auto& instance) {
                           std::string name = "hosts_";
                           for (const int host : instance.param) name += std::to_string(host);
                           return name;
                         });

TEST_P(Conformance, EveryCollectiveMatchesTheSerialModel) { try_all({0, 4, 100, 20'000, 300'004}); }

TEST_P(Conformance, EveryCollectiveMatchesItInManySmallChunks) {
  const Setting chunks("INSTEP_CHUNK_BYTES", "2048");
  try_all({2044, 17'000});
}

TEST_P(Conformance, SharedBuffersGiveTheSameBits) {
  try_all({0, 4, 40'000, 1'200'004}, Memory::shared);
}

TEST_P(Conformance, RanksMayMixSharedAndOrdinaryMemory) {
  const Setting chunks("INSTEP_CHUNK_BYTES", "64");  // Also the least that is used in place.
  try_all({60, 64, 100, 2044, 17'000}, Memory::mixed);
  try_all({64, 100, 2044}, Memory::shared);
}

TEST_P(Conformance, SixteenBitFloatsAreRoundedOnce) {
  run([](Group& group) {
    // 2048 + 1 is 2048 in float16, but 2048 + 1 + 1 is 2050 if it is summed in float32.
    constexpr std::uint16_t two_to_11 = 0x6800;
    constexpr std::uint16_t one = 0x3C00;
    const std::uint16_t own = group.rank() == 0 ? two_to_11 : one;
    const int expected = two_to_11 + ((group.size() - 1) / 2);
    std::vector<std::uint16_t> values(9000, own);
    group.all_reduce({values.data(), values.size(), DType::float16}, Op::sum);
    EXPECT_THAT(values, Each(expected));
    Shared<std::uint16_t> shared(140'001);
    std::ranges::fill(shared, own);
    group.all_reduce({shared.data(), shared.size(), DType::float16}, Op::sum);
    EXPECT_EQ(std::ranges::count(shared, expected), std::ssize(shared));
    const std::vector<std::uint16_t> blocks(static_cast<std::size_t>(group.size()), own);
    group.reduce_scatter(ConstBuffer(blocks.data(), blocks.size(), DType::float16),
                         {values.data(), 1, DType::float16}, Op::sum);
    EXPECT_EQ(values[0], expected);
  });
}

TEST_P(Conformance, AllRanksGetTheSameBitsOnEveryRun) {
  run([](Group& group) {
    std::vector<std::vector<float>> runs;
    for (int turn = 0; turn < 2; ++turn) {
      std::vector<float> values(10'001);
      for (float next = 0.1F; float& value : values)
        value = (next += 0.7F) / static_cast<float>(3 + group.rank());
      group.all_reduce(std::span(values), Op::average);
      for (auto& each : group.all_gather(std::span(values))) runs.push_back(std::move(each));
    }
    EXPECT_THAT(runs, Each(runs.front()));
  });
}

TEST_P(Conformance, UnevenGathersFindTheirCountsAndMoveAnyPlainType) {
  struct Pair {
    int rank;
    char letter;
  };
  run([](Group& group) {
    const std::vector<Pair> mine(static_cast<std::size_t>(group.rank()), {group.rank(), 'x'});
    const int root = group.size() - 1;
    const auto gathered = group.gather(std::span(mine), root);
    ASSERT_EQ(std::ssize(gathered), group.rank() == root ? group.size() : 0);
    for (int rank = 0; const auto& pairs : gathered) {
      EXPECT_EQ(std::ssize(pairs), rank);
      EXPECT_THAT(pairs, Each(testing::FieldsAre(rank++, 'x')));
    }
  });
}

TEST_P(Conformance, MessagesMatchByTagAndKeepTheirOrder) {
  run([](Group& group) {
    const int next = (group.rank() + 1) % group.size();
    const int before = (group.rank() + group.size() - 1) % group.size();
    const std::vector<std::size_t> sizes{0, 1, 4096, 4097, 1'200'000, 3};
    std::vector<std::vector<int>> sent;
    std::vector<Work> sends;
    for (const int tag : {7, 9}) {
      for (const std::size_t size : sizes) {
        auto& values = sent.emplace_back(size);
        std::iota(values.begin(), values.end(), tag);
        sends.push_back(group.send_async(std::span(values), next, tag));
      }
    }
    for (const int tag : {9, 7}) {
      for (std::size_t i = 0; i < sizes.size(); ++i) {
        std::vector<int> values(sizes[i]);
        EXPECT_EQ(group.receive(std::span(values), tag == 9 ? any_source : before, tag), before);
        EXPECT_EQ(values, sent[tag == 7 ? i : i + sizes.size()]);
      }
    }
    for (const Work& send : sends) send.wait();
  });
}

TEST_P(Conformance, ABlockingReceiveOvertakesNeitherAReceiveNorAMessage) {
  run([](Group& group) {
    const int next = (group.rank() + 1) % group.size();
    const int before = (group.rank() + group.size() - 1) % group.size();
    const auto receive = [&](int tag) {
      int value = -1;
      group.receive(std::span(&value, 1), before, tag);
      return value;
    };
    int earliest = -1;
    const Work posted = group.receive_async(std::span(&earliest, 1), before, 1);
    group.barrier();
    int number = 0;
    for (const int tag : {1, 1, 1, 2, 1}) group.send(std::span(&++number, 1), next, tag);
    EXPECT_EQ(receive(1), 2);
    EXPECT_EQ(receive(2), 4);
    EXPECT_EQ(receive(1), 3);
    EXPECT_EQ(receive(1), 5);
    posted.wait();
    EXPECT_EQ(earliest, 1);
  });
}

TEST_P(Conformance, AFloodOfMessagesFillsNoQueueAndLosesNone) {
  if (GetParam().size() == 1) GTEST_SKIP() << "takes two ranks";
  run([](Group& group) {
    for (int number = 0; number < 1500 && group.rank() < 2; ++number) {
      std::vector<int> values(static_cast<std::size_t>(1 + (number * 37 % 900)),
                              group.rank() == 0 ? number : -1);
      if (group.rank() == 0) group.send(std::span(values), 1);
      if (group.rank() == 1) group.receive(std::span(values), 0);
      ASSERT_EQ(values.back(), number);
    }
  });
}

TEST_P(Conformance, APolledReceiveFinishesByItself) {
  run([](Group& group) {
    std::vector<int> received(50'000);
    const std::vector<int> sent(received.size(), 5);
    const Work receiving = group.receive_async(std::span(received), any_source);
    group.barrier();
    const Work sending = group.send_async(std::span(sent), (group.rank() + 1) % group.size());
    while (!receiving.done()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    EXPECT_EQ(received, sent);
    EXPECT_EQ((receiving.source() + 1) % group.size(), group.rank());
  });
}

TEST_P(Conformance, ABadArgumentIsNamedAndLeavesTheGroupUsable) {
  run([](Group& group) {
    const auto refusal = [](auto call) {
      return std::string(thrown_by<std::invalid_argument>(call).what());
    };
    std::array<int, 2> whole{1, 2};
    std::array<std::complex<float>, 1> complex{};
    std::array<float, 1> real{};
    EXPECT_THAT(refusal([&] { group.broadcast(std::span(whole), 9); }), HasSubstr("root 9"));
    EXPECT_THAT(refusal([&] { group.send(std::span(whole), -1); }), HasSubstr("destination -1"));
    EXPECT_THAT(refusal([&] { group.all_reduce(std::span(whole), Op::average); }),
                HasSubstr("average is not defined for int32"));
    EXPECT_THAT(refusal([&] { group.all_reduce(std::span(complex), Op::max); }),
                HasSubstr("complex64"));
    EXPECT_THAT(refusal([&] { group.all_gather(std::span(whole), std::span(real)); }),
                HasSubstr("output"));
    EXPECT_THAT(refusal([&] { group.all_gather(std::span(whole), std::span(whole).first(1)); }),
                HasSubstr("output"));
    group.all_reduce(std::span(whole), Op::sum);
    EXPECT_THAT(whole, ElementsAre(group.size(), 2 * group.size()));
  });
}

TEST(RandomProgram, AgreesWithTheModelAndRaisesNoFalseAlarm) {
  for (const auto& [ranks, hosts] : {std::pair{2, 1}, {3, 1}, {4, 2}, {5, 1}, {6, 3}, {8, 1}}) {
    run_ranks(dealt(ranks, hosts), [](Group& group) {
      run_random_program(group, static_cast<std::uint64_t>(group.size()), 300,
                         std::size_t{1} << 20U);
    });
  }
}

}  // namespace
}  // namespace instep::test
