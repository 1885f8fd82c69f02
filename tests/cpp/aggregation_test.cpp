// How a round of federated learning combines its clients' models.
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>

#include "federated/privacy.hpp"
#include "federated/robust.hpp"
#include "ranks.hpp"

namespace instep::test::aggregation {
namespace {

using testing::DoubleEq;
using testing::Each;
using testing::ElementsAre;
using Vectors = std::vector<std::vector<double>>;

/// Of either sign, over `binades` powers of two.
Vectors random_vectors(std::size_t count, std::size_t length, int binades) {
  std::mt19937_64 generator(count);
  std::uniform_real_distribution<double> digits(-1, 1);
  std::uniform_int_distribution<int> exponents(-binades / 2, binades / 2);
  Vectors vectors(count, std::vector<double>(length));
  for (auto& vector : vectors) {
    for (double& value : vector) value = std::ldexp(digits(generator), exponents(generator));
  }
  return vectors;
}

std::vector<double> sum_on(int ranks, const Vectors& terms) {
  std::vector<double> result;
  run_ranks(dealt(ranks, std::min(ranks, 2)), [&](Group& group) {
    std::vector<double> room(2 * terms[0].size(), 7);
    detail::ReproducibleSum sum(room);
    sum.reset(terms.size());
    for (int term = group.rank(); term < std::ssize(terms); term += ranks) {
      sum.add(0, terms[static_cast<std::size_t>(term)], 1);
    }
    sum.finish(group, {});
    room.resize(terms[0].size());
    if (group.rank() == 0) result = std::move(room);
  });
  return result;
}

TEST(ReproducibleSum, HasTheSameBitsInAnyOrderOnAnyRanks) {
  for (const int binades : {0, 120, 1800}) {
    Vectors terms = random_vectors(127, 300, binades);
    const std::vector<double> expected = sum_on(1, terms);
    for (const int ranks : {1, 2, 3}) {
      std::ranges::shuffle(terms, std::mt19937(static_cast<unsigned>(ranks)));
      EXPECT_EQ(sum_on(ranks, terms), expected);
    }
    for (std::size_t i = 0; i < expected.size(); ++i) {
      long double precise = 0;
      double largest = 0;
      for (const auto& term : terms) {
        precise += term[i];
        largest = std::max(largest, std::abs(term[i]));
      }
      EXPECT_NEAR(expected[i], static_cast<double>(precise), largest * 127 * 127 * 0x1p-51);
    }
  }
}

TEST(ReproducibleSum, KeepsInfinitiesAndTheLeastNumbers) {
  constexpr double endless = std::numeric_limits<double>::infinity();
  constexpr double least = std::numeric_limits<double>::denorm_min();
  const Vectors terms{{1, least, 1e290}, {-endless, least, 0}, {2, least, 0}};
  EXPECT_THAT(sum_on(2, terms), ElementsAre(-endless, 3 * least, DoubleEq(1e290)));
}

TEST(Privacy, ClipsOnlyLongChanges) {
  run_ranks(1, [](Group& group) {
    std::vector<double> room(6);
    detail::ReproducibleSum sum(room);
    sum.reset(3);
    for (std::vector<double> model : Vectors{{31, 41}, {2, 1}, {1e200, 1}}) {
      detail::add_clipped(sum, std::vector<Buffer>{std::span(model)}, std::vector{1.0, 1.0, 9.0},
                          5);
    }
    sum.finish(group, {});
    EXPECT_THAT(std::span(room).first(3), ElementsAre(DoubleEq(4), DoubleEq(4), 0));
  });
}

struct Statistics {
  std::vector<double> median;
  std::vector<double> scores;
};

/// Each model is two tensors. The last of several ranks has no model.
Statistics statistics_on(int ranks, Vectors models) {
  Statistics result;
  run_ranks(dealt(ranks, std::min(ranks, 2)), [&](Group& group) {
    const auto holders = static_cast<std::size_t>(std::max(1, ranks - 1));
    detail::Cohort cohort{
        {}, std::vector<std::size_t>(static_cast<std::size_t>(ranks)), models[0].size()};
    std::vector<std::vector<Buffer>> tensors(models.size());
    for (std::size_t model = 0; model < models.size(); ++model) {
      const std::size_t holder = model * holders / models.size();
      ++cohort.counts[holder];
      tensors[model] = {std::span(models[model]).first(5), std::span(models[model]).subspan(5)};
      if (std::cmp_equal(holder, group.rank())) cohort.own.emplace_back(tensors[model]);
    }
    Statistics own{std::vector<double>(cohort.length), detail::krum_scores(group, cohort, 3, {})};
    detail::trimmed_mean(group, cohort, (models.size() - 1) / 2, own.median, {});
    if (group.rank() == 0) result = std::move(own);
  });
  return result;
}

TEST(Robust, GivesTheMedianAndKrumsScores) {
  Vectors models;
  for (const double value : {0, 1, 3, 7, 12, 100}) models.emplace_back(30'000, value);
  Statistics found = statistics_on(3, models);
  EXPECT_THAT(found.median, Each(5));
  for (double& score : found.scores) score /= 30'000;
  EXPECT_THAT(found.scores, ElementsAre(59, 41, 29, 77, 227, 25'802));
}

TEST(Robust, DoesNotDependOnTheRanks) {
  const Vectors models = random_vectors(9, 25'001, 10);
  const Statistics expected = statistics_on(1, models);
  const Statistics found = statistics_on(3, models);
  EXPECT_EQ(found.median, expected.median);
  EXPECT_EQ(found.scores, expected.scores);
}

}  // namespace
}  // namespace instep::test::aggregation
