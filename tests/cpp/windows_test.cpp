#include "data/windows.hpp"

#include <gmock/gmock.h>

#include <cmath>
#include <limits>

#include "data/sketches.hpp"

namespace instep::test {
namespace {

using detail::Sketch;
using testing::ElementsAre;

TEST(Windows, TheLastEndsWithTheVolumeAndALongOneIsCentred) {
  EXPECT_THAT(
      detail::window_starts({10, 4, 2, 3}, {4, 4, 5, 2}, {0.25, 0.5, 0, 0.99}),
      ElementsAre(ElementsAre(0, 3, 6), ElementsAre(0), ElementsAre(-1), ElementsAre(0, 1)));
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
