#include "instep/average.hpp"

#include <gmock/gmock.h>

#include <cmath>
#include <limits>
#include <numeric>
#include <thread>

#include "federated/flat.hpp"
#include "federated/model_server.hpp"
#include "federated/push_sum.hpp"
#include "ranks.hpp"

namespace instep::test {
namespace {

using testing::DoubleNear;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using Kind = detail::UpdateRule::Kind;

constexpr double infinity = std::numeric_limits<double>::infinity();

TEST(Average, WeighsTensorsOfMixedTypes) {
  for (const int hosts : {1, 2}) {
    run_ranks(dealt(2, hosts), [](Group& group) {
      const bool first = group.rank() == 0;
      std::vector<std::int64_t> counts{first ? 10 : 22, first ? -1 : -2};
      std::vector<float> many(200'001);
      std::iota(many.begin(), many.end(), first ? 0.0F : 4.0F);
      std::complex<double> wave = first ? std::complex(4.0, 0.0) : std::complex(0.0, 4.0);
      std::uint16_t half = first ? 0x4400 : 0x4800;  // 4 and 8
      average(group,
              {std::span(counts), std::span(many), std::span(&wave, 1), {&half, 1, DType::float16}},
              first ? 1 : 3);
      EXPECT_THAT(counts, ElementsAre(19, -2));
      std::vector<float> expected(many.size());
      std::iota(expected.begin(), expected.end(), 3.0F);
      EXPECT_EQ(many, expected);
      EXPECT_EQ(wave, std::complex(1.0, 3.0));
      EXPECT_EQ(half, 0x4700);  // 7
    });
  }
}

TEST(Average, SumsInFloat64) {
  run_ranks(3, [](Group& group) {
    float value = std::array{3e8F, 3.0F, -3e8F}.at(static_cast<std::size_t>(group.rank()));
    average(group, std::span(&value, 1), 1);
    EXPECT_EQ(value, 1.0F);
  });
}

TEST(Average, BadArgumentsChangeNothingAndLeaveTheGroupUsable) {
  run_ranks(2, [](Group& group) {
    const bool first = group.rank() == 0;
    std::array<double, 2> values{1.0 + group.rank(), first ? 5 : std::nan("")};
    const auto refused = [&](double weight, const std::string& why) {
      const auto call = [&] { average(group, std::span(values), first ? 1 : weight); };
      if (first) {
        EXPECT_THAT(thrown_by<RemoteError>(call).what(), HasSubstr(why));
      } else {
        EXPECT_THAT(thrown_by<std::invalid_argument>(call).what(), HasSubstr(why));
      }
    };
    refused(-1, "not negative");
    refused(1, "tensor 0 holds NaN");
    if (!first) values[1] = infinity;
    refused(1, "tensor 0 holds NaN or infinity");
    EXPECT_THROW(average(group, std::span(values), 0), std::invalid_argument);
    EXPECT_THROW(average(group, {{values.data(), 1, DType::bytes}}, 1), std::invalid_argument);
    EXPECT_EQ(values[0], 1.0 + group.rank());
    average(group, std::span(values), first ? 2 : 0);
    EXPECT_THAT(values, ElementsAre(1, 5));
  });
}

TEST(Average, NamesTheTensorThatDiffers) {
  run_ranks(3, [](Group& group) {
    std::vector<float> same(2);
    std::vector<float> odd(group.rank() == 2 ? 4 : 3);
    const auto error =
        thrown_by<MismatchError>([&] { average(group, {std::span(same), std::span(odd)}, 1); });
    EXPECT_THAT(error.what(), HasSubstr("tensor 1 is float32[3] on rank 0, but float32[4]"));
    EXPECT_THAT(error.ranks(), ElementsAre(2));
  });
}

TEST(Flat, IntegersRoundToTheNearestAndSaturate) {
  std::array<std::int8_t, 5> small{};
  std::array<std::uint64_t, 2> large{};
  const std::vector<Buffer> tensors{std::span(small), std::span(large)};
  detail::flat::write(std::vector{2.5, 3.5, -2.6, 300.0, -300.0, 0x1p64, -1.0}, tensors);
  EXPECT_THAT(small, ElementsAre(2, 4, -3, 127, -128));
  EXPECT_THAT(large, ElementsAre(std::numeric_limits<std::uint64_t>::max(), 0));
  EXPECT_THROW(detail::flat::write(std::vector{1.0}, tensors), std::invalid_argument);
}

TEST(Flat, OnlyANewInfinityHasDiverged) {
  std::array<double, 1> weights{1};
  std::array<double, 2> mask{0, -infinity};
  const std::vector<Buffer> tensors{std::span(weights), std::span(mask)};
  EXPECT_EQ(detail::flat::find_diverged(tensors, std::vector{2.0, 0.0, -infinity}), std::nullopt);
  EXPECT_EQ(detail::flat::find_diverged(tensors, std::vector{2.0, 0.0, 0.0}), 1);
}

TEST(GlobalModel, WeighsUpdatesByStaleness) {
  detail::GlobalModel mixed(std::vector{8.0}, {.rate = 0.5, .staleness_exponent = 0.5});
  mixed.add(0, std::vector{0.0}, 100, 3);  // The share is 0.5 / sqrt(4).
  EXPECT_THAT(*mixed.snapshot(), ElementsAre(6));

  detail::GlobalModel buffered(std::vector{10.0, 10.0}, {.kind = Kind::buffer,
                                                         .buffer = 2,
                                                         .rate = 2,
                                                         .staleness_exponent = 1,
                                                         .parameter_length = 1});
  buffered.add(0, std::vector{4.0, 4.0}, 3, 0);
  EXPECT_EQ(buffered.version(), 0);
  buffered.add(1, std::vector{8.0, 8.0}, 2, 1);  // The shares are 3 and 1, so the mean is 5.
  EXPECT_THAT(*buffered.snapshot(), ElementsAre(20, 5));
}

TEST(GlobalModel, KeepsNoTraceOfAReplacedModel) {
  detail::GlobalModel model(std::vector{0.0, -infinity}, {.kind = Kind::latest});
  model.add(0, std::vector{1e300, -infinity}, 5, 0);
  model.add(100, std::vector{8.0, -infinity}, 1, 9);
  model.add(0, std::vector{4.0, -infinity}, 3, 0);
  EXPECT_THAT(*model.snapshot(), ElementsAre(5, -infinity));
}

TEST(ModelServer, CountsEachUpdateOnceWhileAllRanksSubmit) {
  run_ranks(3, [](Group& group) {
    constexpr std::int64_t updates = 200;
    const std::vector<double> change(5000, 1.0);
    std::vector<double> model(change.size());
    detail::RunChannel channel{group, 7, {}};
    const auto take_part = [&](auto submit) {
      for (detail::Receipt receipt; !receipt.over; std::this_thread::yield()) {
        receipt = submit(detail::Submission{change, 1, receipt.version, group.rank(), "kept"});
        EXPECT_EQ(model.back(), receipt.version);
      }
    };
    if (group.rank() == 0) {
      const detail::UpdateRule rule{.kind = Kind::buffer, .buffer = 1, .parameter_length = 5000};
      detail::ModelServer server(channel, {{model, rule}, {{}, {}, {}}}, updates);
      take_part([&](const auto& submission) { return server.submit(submission, model); });
      EXPECT_THAT(server.finish(model).lost, ElementsAre());
      const detail::Ledger ledger = server.ledger();
      for (const auto& client : ledger.clients) {
        EXPECT_EQ(client.state ? *client.state : "", client.turns > 0 ? "kept" : "");
      }
    } else {
      take_part([&](const auto& submission) { return submit_update(channel, submission, model); });
      leave_run(channel);
    }
    EXPECT_THAT(model, Each(updates));
    group.barrier();
  });
}

TEST(PushSum, ConservesMassWhateverTheStepCounts) {
  run_ranks(5, [](Group& group) {
    std::vector<double> values(5000, group.rank());
    const std::vector<Buffer> model{std::span(values)};
    detail::PushSum gossip(group, {1, 2, 4}, std::vector<double>(5, 1), 1,
                           {.share = 1, .receipt = 2, .notice = 3}, {});
    gossip.start_from(model);
    for (int step = 0; step < 30 * group.rank(); ++step) EXPECT_TRUE(gossip.step(model));
    gossip.finish(model);
    EXPECT_THAT(values, Each(DoubleNear(2, 1e-12)));
  });
}

}  // namespace
}  // namespace instep::test
