#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numbers>

#include "active/diverse.hpp"
#include "ranks.hpp"

namespace instep::test {
namespace {

using detail::Draws;
using testing::ElementsAre;
using testing::IsEmpty;
using Ids = std::vector<std::int64_t>;
using Rows = std::vector<std::vector<float>>;

constexpr double infinity = std::numeric_limits<double>::infinity();

/// With `levels`, values are small whole numbers, so that many distances tie.
Rows random_rows(std::size_t count, std::size_t width, std::uint64_t seed, int levels = 0) {
  Rows rows(count);
  for (std::size_t i = 0; i < count; ++i) {
    for (std::size_t j = 0; j < width; ++j) {
      const double value = Draws(seed, i).uniform(static_cast<std::int64_t>(j));
      rows[i].push_back(static_cast<float>(levels > 0 ? std::floor(value * levels) : value - 0.5));
    }
  }
  return rows;
}

/// One rank's rows, in falling order of id. Of three ranks or more, the last has none.
struct OwnRows {
  OwnRows(const Group& group, const Rows& rows) : width(rows.at(0).size()) {
    const int holders = group.size() < 3 ? group.size() : group.size() - 1;
    for (std::int64_t id = std::ssize(rows) - 1; id >= 0; --id) {
      if (id % holders != group.rank()) continue;
      ids.push_back(id);
      std::ranges::copy(rows[static_cast<std::size_t>(id)], std::back_inserter(values));
    }
  }

  [[nodiscard]] detail::Candidates candidates() const { return {ids, values, width}; }

  Ids ids;
  std::vector<float> values;
  std::size_t width;
};

double squared_distance(const std::vector<float>& a, const std::vector<float>& b) {
  double sum = 0;
  for (std::size_t i = 0; i < a.size(); ++i) sum += std::pow(double{a[i]} - b[i], 2);
  return sum;
}

/// Computes every distance anew at every step.
template <class Worth>
Ids serial_picks(const Rows& rows, Rows centres, std::size_t count, Worth worth) {
  Ids picked;
  while (picked.size() < std::min(count, rows.size())) {
    std::vector<double> worths;
    for (const auto& row : rows) {
      const std::int64_t id = std::ssize(worths);
      double nearest = infinity;
      for (const auto& centre : centres) nearest = std::min(nearest, squared_distance(row, centre));
      worths.push_back(std::ranges::count(picked, id) > 0 ? -1 : worth(picked.size(), id, nearest));
    }
    picked.push_back(std::ranges::max_element(worths) - worths.begin());
    centres.push_back(rows[static_cast<std::size_t>(picked.back())]);
  }
  return picked;
}

void on_every_placement(const std::function<void(Group&)>& body) {
  for (const auto& placement : {dealt(1), dealt(2), dealt(4), dealt(3, 2)}) {
    run_ranks(placement, body);
  }
}

TEST(SelectionScores, ASampleScoresTheMeanOfItsPositions) {
  const std::array<double, 8> outputs{1, 3, 0.1, 0.1, 0, 4, 7, 1};
  std::array<double, 2> scores{};
  detail::score_uncertainty("variance", outputs, 2, 1, scores);
  EXPECT_THAT(scores, ElementsAre(0.5, 6.5));
  EXPECT_THROW(detail::score_uncertainty("variance", outputs, 3, 1, scores), std::invalid_argument);
  EXPECT_TRUE(std::isnan(detail::variance(std::array{1.0, infinity})));
}

TEST(SelectionCoreset, PicksWhatTheSerialAlgorithmPicksOnAnyRanks) {
  for (const int levels : {0, 2}) {
    for (const std::size_t width : {3U, 19U}) {
      const Rows rows = random_rows(90, width, 1, levels);
      const Rows centres = random_rows(7, width, 2, levels);
      const Ids expected = serial_picks(rows, centres, 25, [](auto, auto, double d) { return d; });
      on_every_placement([&](Group& group) {
        const OwnRows mine(group, rows);
        EXPECT_EQ(pick_coreset(group, mine.candidates(), OwnRows(group, centres).values, 25, {}),
                  expected);
      });
    }
  }
}

TEST(SelectionCoreset, StartsAtTheLowestIdWithoutCentresAndStopsWhenNoneIsLeft) {
  on_every_placement([](Group& group) {
    const OwnRows mine(group, {{0}, {1}, {3e38F}, {1}, {-2e38F}});
    EXPECT_THAT(pick_coreset(group, mine.candidates(), {}, 9, {}), ElementsAre(0, 2, 4, 1, 3));
    EXPECT_THAT(detail::pick_coreset(group, {{}, {}, 1}, {}, 9, {}), IsEmpty());
  });
}

TEST(SelectionBadge, PicksWhatSeedingOnTheFormedGradientsPicksOnAnyRanks) {
  constexpr std::size_t classes = 3;
  const Rows rows = random_rows(90, classes + 11, 3);
  Rows gradients;
  for (const auto& row : rows) {
    auto& gradient = gradients.emplace_back();
    for (const float factor : std::span(row).first(classes)) {
      for (const float value : std::span(row).subspan(classes)) gradient.push_back(factor * value);
    }
  }
  const Draws draws(5, 2);
  const std::vector<float> origin(gradients[0].size());
  const Ids expected =
      serial_picks(gradients, {}, 25, [&](std::size_t step, std::int64_t id, double nearest) {
        if (step == 0) return squared_distance(gradients[static_cast<std::size_t>(id)], origin);
        return nearest / -std::log(1 - draws.at_step(step).uniform(id));
      });
  on_every_placement([&](Group& group) {
    EXPECT_EQ(pick_badge(group, OwnRows(group, rows).candidates(), classes, 25, draws, {}),
              expected);
  });
}

TEST(SelectionBadge, DrawsInProportionToTheSquaredDistance) {
  run_ranks(1, [](Group& group) {
    const OwnRows mine(group, {{1, 4}, {1, 3}, {1, 2}, {1, 1}, {1, 4}});
    constexpr std::uint64_t trials = 7000;
    std::array<int, 5> second{};
    for (std::uint64_t seed = 0; seed < trials; ++seed) {
      ++second.at(static_cast<std::size_t>(
          pick_badge(group, mine.candidates(), 1, 2, {seed, 0}, {}).at(1)));
    }
    EXPECT_EQ(second[0] + second[4], 0);
    EXPECT_NEAR(second[1], 500, 80);
    EXPECT_NEAR(second[2], 2000, 150);
    EXPECT_NEAR(second[3], 4500, 150);
  });
}

TEST(SelectionBadge, PicksEqualSamplesOnceEach) {
  on_every_placement([](Group& group) {
    const OwnRows mine(group, Rows(4, {0.3F, 0.7F, 0.1F}));
    EXPECT_THAT(pick_badge(group, mine.candidates(), 2, 9, {0, 0}, {}), ElementsAre(0, 1, 2, 3));
  });
}

TEST(SelectionScores, FollowTheirDefinitions) {
  const std::array logits{std::log(0.2), std::log(0.5), -infinity, std::log(0.3)};
  EXPECT_NEAR(detail::least_confidence(logits), 0.5, 1e-11);
  EXPECT_NEAR(detail::margin(logits), 0.8, 1e-11);
  EXPECT_NEAR(detail::entropy(logits), 1.0296530140645737, 1e-11);
  EXPECT_NEAR(detail::bald(std::array{0.0, -infinity, -infinity, 0.0}, 2), std::numbers::ln2,
              1e-11);
  EXPECT_EQ(detail::bald(std::array{0.1, 0.7, 0.1, 0.7, 0.1, 0.7}, 2), 0);
  std::array<float, 4> gradient{};
  detail::logit_gradient(logits, gradient);
  EXPECT_THAT(gradient, testing::Pointwise(testing::FloatEq(), std::array{0.2F, -0.5F, 0.F, 0.3F}));
}

TEST(SelectionScores, TellConfidentSamplesApartIgnoreClassOrderAndPassNanOn) {
  for (const auto score : {detail::least_confidence, detail::margin, detail::entropy}) {
    EXPECT_GT(score(std::array{200.0, 0.0}), score(std::array{201.0, 0.0}));
    std::array logits{0.1, 0.7, 1.3, 2.9, 3.1};
    const double first = score(logits);
    while (std::ranges::next_permutation(logits).found) EXPECT_EQ(score(logits), first);
    for (const double bad : {std::nan(""), infinity}) {
      EXPECT_TRUE(std::isnan(score(std::array{bad, 0.0})));
      EXPECT_TRUE(std::isnan(score(std::array{0.0, bad})));
    }
    EXPECT_TRUE(std::isnan(score(std::array{-infinity, -infinity})));
  }
  EXPECT_TRUE(std::isnan(detail::bald(std::array{0.0, 1.0, std::nan(""), 1.0}, 2)));
}

}  // namespace
}  // namespace instep::test
