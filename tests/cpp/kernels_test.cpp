#include "kernels/kernels.hpp"

#include <gmock/gmock.h>

#include <bit>
#include <cmath>
#include <complex>
#include <numeric>
#include <random>

#include "kernels/copy.hpp"
#include "ranks.hpp"

namespace instep::test {
namespace {

using kernels::Kernels;
using testing::ElementsAre;

class EachInstructionSet : public testing::TestWithParam<const Kernels*> {
 protected:
  template <class T>
  static std::vector<T> reduce(std::vector<std::vector<T>> inputs, Op op,
                               DType dtype = dtype_of<T>()) {
    std::vector<const std::byte*> pointers;
    pointers.reserve(inputs.size());
    for (const auto& input : inputs) pointers.push_back(std::as_bytes(std::span(input)).data());
    const auto count = static_cast<int>(inputs.size());
    // In place, into the last input, which an all-reduce's last rank does.
    GetParam()->reduce({std::as_writable_bytes(std::span(inputs.back())).data(), pointers.data(),
                        count, inputs.back().size(), dtype, op, count});
    return inputs.back();
  }

  template <class T, class Combine>
  static void compare(Op op, Combine combine) {
    std::mt19937_64 random(static_cast<std::uint64_t>(op));
    for (const std::size_t ranks : {1U, 2U, 5U}) {
      std::vector inputs(ranks, std::vector<T>(4099));
      for (auto& input : inputs) {
        for (T& value : input) {
          value = static_cast<T>(static_cast<std::int64_t>(random()));
          if constexpr (std::is_floating_point_v<T>) value /= static_cast<T>(3e18);
        }
      }
      std::vector<T> expected = inputs.front();
      for (std::size_t rank = 1; rank < ranks; ++rank) {
        std::ranges::transform(expected, inputs[rank], expected.begin(),
                               [&](T a, T b) { return static_cast<T>(combine(a, b)); });
      }
      for (T& value : expected) value = op == Op::average ? value / static_cast<T>(ranks) : value;
      ASSERT_EQ(reduce(inputs, op), expected) << name_of(op) << " of " << name_of(dtype_of<T>());
    }
  }

  template <class T>
  static void compare_all() {
    using Wrapping = std::conditional_t<std::is_integral_v<T>, std::uint64_t, T>;
    compare<T>(Op::sum, std::plus<Wrapping>());
    compare<T>(Op::product, std::multiplies<Wrapping>());
    compare<T>(Op::min, std::ranges::min);
    compare<T>(Op::max, std::ranges::max);
    if constexpr (std::is_integral_v<T>) {
      compare<T>(Op::bit_and, std::bit_and());
      compare<T>(Op::bit_or, std::bit_or());
      compare<T>(Op::bit_xor, std::bit_xor());
    } else {
      compare<T>(Op::average, std::plus());
    }
  }

  template <class... T>
  static void compare_types() {
    (compare_all<T>(), ...);
  }

  static std::vector<std::uint16_t> narrow(const std::vector<float>& values, DType dtype) {
    std::vector<std::uint16_t> bits(values.size());
    GetParam()->narrow(std::as_writable_bytes(std::span(bits)).data(), values.data(), bits.size(),
                       dtype);
    return bits;
  }
};

INSTANTIATE_TEST_SUITE_P(Kernels, EachInstructionSet, testing::ValuesIn(kernels::available()),
                         [](const auto& instance) { return instance.param->name; });

TEST_P(EachInstructionSet, MatchesAPlainLoop) {
  compare_types<std::int8_t, std::int16_t, std::int32_t, std::int64_t, std::uint8_t, std::uint16_t,
                std::uint32_t, std::uint64_t, float, double>();
}

TEST_P(EachInstructionSet, BooleansStayZeroOrOne) {
  const std::vector<std::vector<std::uint8_t>> inputs{{0, 0, 1, 1}, {0, 1, 0, 1}};
  for (const Op op : {Op::sum, Op::max, Op::bit_or})
    EXPECT_THAT(reduce(inputs, op, DType::boolean), ElementsAre(0, 1, 1, 1));
  for (const Op op : {Op::product, Op::min, Op::bit_and})
    EXPECT_THAT(reduce(inputs, op, DType::boolean), ElementsAre(0, 0, 0, 1));
  EXPECT_THAT(reduce(inputs, Op::bit_xor, DType::boolean), ElementsAre(0, 1, 1, 0));
}

TEST_P(EachInstructionSet, ComplexNumbers) {
  using Complex = std::complex<double>;
  const std::vector<std::vector<Complex>> inputs{{{1, 2}}, {{3, -1}}};
  EXPECT_THAT(reduce(inputs, Op::sum), ElementsAre(Complex(4, 1)));
  EXPECT_THAT(reduce(inputs, Op::average), ElementsAre(Complex(2, 0.5)));
  EXPECT_THAT(reduce(inputs, Op::product), ElementsAre(Complex(5, 5)));
}

TEST_P(EachInstructionSet, NanWinsAnExtremeFromEitherSide) {
  const std::vector<float> nans(40, NAN);
  const std::vector<float> ones(40, 1);
  for (const Op op : {Op::min, Op::max}) {
    EXPECT_THAT(reduce<float>({nans, ones}, op), testing::Each(testing::IsNan()));
    EXPECT_THAT(reduce<float>({ones, nans}, op), testing::Each(testing::IsNan()));
  }
}

TEST_P(EachInstructionSet, EverySixteenBitFloatConvertsExactlyAndRoundsToEven) {
  for (const auto& [dtype, fraction_bits] : {std::pair{DType::float16, 10}, {DType::bfloat16, 7}}) {
    const int unit = 1 << fraction_bits;
    const int infinity = 0x8000 - unit;
    const int bias = infinity / unit / 2;
    const auto value_of = [&](int bits) {
      return std::ldexp((bits % unit) + (bits < unit ? 0 : unit),
                        std::max(bits / unit, 1) - bias - fraction_bits);
    };
    std::vector<std::uint16_t> patterns;
    std::vector<std::uint16_t> rounded;
    std::vector<float> exact;
    std::vector<float> between;
    for (int bits = 0; bits < infinity; ++bits) {
      patterns.push_back(static_cast<std::uint16_t>(bits | 0x8000));
      exact.push_back(static_cast<float>(-value_of(bits)));
      const auto tie = static_cast<float>((value_of(bits) + value_of(bits + 1)) / 2);
      between.insert(between.end(),
                     {std::nextafter(tie, 0.0F), tie, std::nextafter(tie, INFINITY)});
      for (const int up : {0, bits % 2, 1})
        rounded.push_back(static_cast<std::uint16_t>(bits + up));
    }
    std::vector<float> widened(patterns.size());
    GetParam()->widen(widened.data(), std::as_bytes(std::span(patterns)).data(), widened.size(),
                      dtype);
    EXPECT_EQ(widened, exact);
    EXPECT_EQ(narrow(exact, dtype), patterns);
    EXPECT_EQ(narrow(between, dtype), rounded);
    EXPECT_THAT(narrow({INFINITY, NAN}, dtype), ElementsAre(infinity, testing::Gt(infinity)));
  }
}

TEST_P(EachInstructionSet, AnAverageOfHalvesDoesNotOverflow) {
  const std::vector<std::uint16_t> largest(20, 0x7BFF);
  EXPECT_EQ(reduce<std::uint16_t>({largest, largest, largest}, Op::average, DType::float16),
            largest);
}

TEST_P(EachInstructionSet, CopiesPastTheCacheAtAnyAlignment) {
  std::vector<std::uint8_t> source(300);
  std::iota(source.begin(), source.end(), 1);
  for (std::size_t offset = 0; offset < 64; ++offset) {
    for (const std::size_t bytes : {1U, 33U, 63U, 64U, 299U}) {
      std::vector<std::uint8_t> copy(400);
      std::vector<std::uint8_t> expected = copy;
      std::copy_n(source.data(), bytes, &expected[offset]);
      GetParam()->copy_past_cache(reinterpret_cast<std::byte*>(&copy[offset]),
                                  std::as_bytes(std::span(source)).data(), bytes);
      ASSERT_EQ(copy, expected);
    }
  }
}

TEST(CopyBytes, IsRightAtAnyDistanceAndWithOverlap) {
  constexpr std::size_t page = 4096;
  std::vector<std::byte> original(8 * page);
  for (std::size_t at = 0; auto& byte : original) byte = static_cast<std::byte>(at++ % 251);
  for (const std::size_t pages : {0U, 1U, 4U}) {
    for (std::size_t ahead = pages * page; ahead < (pages * page) + 40; ++ahead) {
      for (const std::size_t bytes : {0U, 2048U, 2049U, 4096U, 10'001U}) {
        std::vector<std::byte> expected = original;
        std::copy_n(original.data(), bytes, &expected[ahead]);
        std::vector<std::byte> memory = original;
        ASSERT_EQ(kernels::copy_bytes({memory.data(), bytes}, &memory[ahead]),
                  &memory[ahead + bytes]);
        ASSERT_TRUE(memory == expected) << bytes << " bytes, " << ahead << " ahead";
      }
    }
  }
}

TEST_P(EachInstructionSet, CanBeForcedBySetting) {
  const Setting forced("INSTEP_KERNELS", GetParam()->name);
  EXPECT_EQ(&kernels::select(GetParam()->name), GetParam());
  run_ranks(2, [](Group& group) {
    std::vector<float> values(100, static_cast<float>(group.rank() + 1));
    group.all_reduce(std::span(values), Op::sum);
    EXPECT_THAT(values, testing::Each(3));
  });
}

TEST(Settings, NonsenseIsRefusedByName) {
  for (const char* name : {"INSTEP_KERNELS", "INSTEP_CHUNK_BYTES", "INSTEP_REPORT_AFTER",
                           "INSTEP_DEADLOCK_GRACE", "INSTEP_HOST_TIMEOUT"}) {
    for (const char* value : {"soon", "-1", "100 s"}) {
      const Setting setting(name, value);
      EXPECT_THAT(thrown_by<std::invalid_argument>([] { Group::from_environment(); }).what(),
                  testing::HasSubstr(name));
    }
  }
}

}  // namespace
}  // namespace instep::test
