#include "data/windows.hpp"

#include <gmock/gmock.h>

#include <cmath>
#include <limits>
#include <numeric>

#include "data/sketches.hpp"

namespace instep::test {
namespace {

using detail::Blend, detail::Sketch, detail::WindowPlan, detail::WindowWeights;
using testing::ElementsAre;

TEST(Windows, TheLastEndsWithTheVolumeAndALongOneIsCentred) {
  const WindowPlan plan({10, 4, 2, 3}, {4, 4, 5, 2}, {0.25, 0.5, 0, 0.99});
  EXPECT_THAT(plan.axes()[0].starts, ElementsAre(0, 3, 6));
  EXPECT_THAT(plan.axes()[1].starts, ElementsAre(0));
  EXPECT_THAT(plan.axes()[2].starts, ElementsAre(-1));
  EXPECT_THAT(plan.axes()[3].starts, ElementsAre(0, 1));
  EXPECT_EQ(plan.count(), 6);
  EXPECT_THAT(plan.corner(3), ElementsAre(3, 0, -1, 1));
}

TEST(Windows, BlendingWindowsOfAVolumeGivesThatVolume) {
  const WindowPlan plan({2, 7, 3}, {5, 3, 4}, {0.5, 0.5, 0.5});
  const auto value_at = [](std::int64_t channel, std::int64_t x, std::int64_t y, std::int64_t z) {
    const bool is_padding = x < 0 || x >= 2 || z < 0 || z >= 3;
    return is_padding ? 1e9 : static_cast<double>((42 * channel) + (21 * x) + (3 * y) + z);
  };
  for (const auto weights : {WindowWeights::constant, WindowWeights::gaussian}) {
    Blend blend(plan, weights);
    std::vector<double> output(84);
    std::vector<double> window(120);
    for (std::int64_t number = 0; number < plan.count(); ++number) {
      const auto corner = plan.corner(number);
      for (std::int64_t at = 0; double& value : window) {
        value = value_at(at / 60, corner[0] + (at / 12 % 5), corner[1] + (at / 4 % 3),
                         corner[2] + (at % 4));
        ++at;
      }
      EXPECT_FALSE(blend.is_whole());
      blend.add<double>(window, output);
    }
    std::vector<double> expected(output.size());
    std::iota(expected.begin(), expected.end(), 0);
    EXPECT_THAT(output, testing::Pointwise(testing::DoubleNear(1e-12), expected));
    EXPECT_THROW(blend.add<double>(window, output), std::invalid_argument);
  }
}

TEST(Sketch, TellsRoundingFromAChangeAtEveryLength) {
  const auto agree = [](const std::vector<float>& one, const std::vector<float>& other) {
    return Sketch(std::span(one), 1e-3F).agrees_with(Sketch(std::span(other), 1e-3F));
  };
  for (std::size_t length = 2; length < 5000; length += 1 + (length / 8)) {
    std::vector<float> first(length);
    for (float at = 0; float& value : first) value = std::cos(at++);
    auto other = first;
    for (float at = 0; float& value : other) value *= 1 + (1e-4F * std::sin(at += 7));
    EXPECT_TRUE(agree(first, other)) << length;
    other.back() += 1;
    EXPECT_FALSE(agree(first, other)) << length;
    EXPECT_FALSE(agree(first, {first.rbegin(), first.rend()})) << length;
    EXPECT_FALSE(agree(std::vector(length, 1.0F), std::vector(length, -1.0F))) << length;
    other = first;
    other[0] = std::numeric_limits<float>::quiet_NaN();
    EXPECT_FALSE(agree(first, other));
    first[0] = -other[0];
    EXPECT_TRUE(agree(first, other));
  }
}

}  // namespace
}  // namespace instep::test
