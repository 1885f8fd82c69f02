#include "training/pairwise_sum.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <random>

#include "group/core.hpp"
#include "ranks.hpp"

namespace instep::test {
namespace {

using detail::PairwiseSum;
using Terms = std::vector<std::vector<double>>;

/// Of very different sizes, so that every order of adding them rounds differently.
Terms wild_terms(std::size_t count, std::size_t length) {
  std::mt19937_64 random(count);
  Terms terms(count, std::vector<double>(length));
  for (auto& term : terms) {
    for (double& value : term) {
      value = std::ldexp(std::normal_distribution()(random), static_cast<int>(random() % 20));
    }
  }
  return terms;
}

void add_term(std::vector<double>& sum, const std::vector<double>& term) {
  std::ranges::transform(sum, term, sum.begin(), std::plus());
}

std::vector<double> level_by_level(Terms terms) {
  for (std::size_t gap = 1; gap < terms.size(); gap *= 2) {
    for (std::size_t at = 0; at + gap < terms.size(); at += 2 * gap) {
      add_term(terms[at], terms[at + gap]);
    }
  }
  return terms[0];
}

std::vector<double> on_all_ranks(Group& group, const Terms& terms,
                                 const std::vector<std::size_t>& counts) {
  const PairwiseSum sum(counts, detail::Access::core(group).parts().hosts);
  const std::size_t first = std::reduce(counts.begin(), counts.begin() + group.rank());
  Terms stack;
  for (std::size_t at = 0; at < counts[static_cast<std::size_t>(group.rank())]; ++at) {
    stack.push_back(terms[first + at]);
    for (std::size_t left = sum.additions_after(first + at); left > 0; --left) {
      add_term(stack[stack.size() - 2], stack.back());
      stack.pop_back();
    }
  }
  std::vector<Buffer> own;
  for (auto& part : stack) own.emplace_back(std::span(part));
  std::vector<double> output(terms[0].size());
  std::vector<double> scratch(sum.scratch_slices() * output.size() / counts.size());
  sum.finish(group, own, std::span(scratch), std::span(output), 0, {});
  return output;
}

TEST(PairwiseSum, HasTheSameBitsHoweverTheTermsAreDealt) {
  for (const Placement& placement :
       {dealt(1), dealt(2), dealt(3, 2), dealt(5), Placement{0, 0, 1, 1, 1}}) {
    run_ranks(placement, [](Group& group) {
      for (std::size_t count = 1; count < 24; ++count) {
        const Terms terms = wild_terms(count, 2100);  // No message that is sent at once.
        std::mt19937_64 random(count);
        std::vector<std::size_t> counts(static_cast<std::size_t>(group.size()));
        for (std::size_t term = 0; term < count; ++term) ++counts[random() % counts.size()];
        EXPECT_EQ(on_all_ranks(group, terms, counts), level_by_level(terms));
      }
    });
  }
}

TEST(PairwiseSum, ARankHoldsAtMostTwoPartsForEachLevel) {
  for (std::size_t first = 0; first < 70; ++first) {
    for (const std::size_t count : {1U, 7U, 62U, 1000U}) {
      const PairwiseSum sum(std::vector<std::size_t>{first, count, 3});
      std::size_t held = 0;
      for (std::size_t term = first; term < first + count; ++term) {
        ASSERT_LE(++held, 2 * std::bit_width(count));
        held -= sum.additions_after(term);
      }
      EXPECT_EQ(held, sum.part_counts()[1]);
    }
  }
}

TEST(PairwiseSum, OnlyAHostsSubtreesLeaveIt) {
  const std::vector<std::vector<int>> hosts{{0, 1, 2, 3}, {4, 5, 6, 7}};
  const PairwiseSum sum(std::vector<std::size_t>(8, 2), hosts);
  EXPECT_EQ(sum.handovers().size(), 6U);
  EXPECT_EQ(sum.last_additions(), (std::vector<PairwiseSum::Addition>{{0, 1}}));
}

TEST(PairwiseSum, RefusesNoTermsAndBuffersThatDoNotFit) {
  EXPECT_THROW(PairwiseSum(std::vector<std::size_t>{0, 0}), std::invalid_argument);
  run_ranks(1, [](Group& group) {
    const PairwiseSum sum(std::vector<std::size_t>{1});
    std::vector<double> part(4);
    std::vector<double> scratch(3);
    const std::vector<Buffer> own{std::span(part)};
    EXPECT_THROW(sum.finish(group, own, std::span(scratch), std::span(part), 0, {}),
                 std::invalid_argument);
  });
}

}  // namespace
}  // namespace instep::test
