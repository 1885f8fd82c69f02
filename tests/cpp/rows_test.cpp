#include "instep/rows.hpp"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <random>

#include "ranks.hpp"
#include "rows/id_order.hpp"
#include "rows/row_plan.hpp"

namespace instep::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using Ids = std::vector<std::int64_t>;

/// Dense, sparse, huge and skewed, all with repeats.
std::vector<Ids> id_sets(std::size_t count) {
  std::mt19937_64 random(count);
  std::vector<Ids> sets(5);
  for (std::size_t i = 0; i < count; ++i) {
    const auto any = static_cast<std::int64_t>(random());
    sets[0].push_back(any % static_cast<std::int64_t>(count));
    sets[1].push_back(sets[0].back() * 1'000'003);
    sets[2].push_back(i % 5 == 4 ? sets[2][i / 2] : any);
    sets[3].push_back(any >> (random() % 64));
    sets[4].push_back(any < 0 ? std::numeric_limits<std::int64_t>::min()
                              : std::numeric_limits<std::int64_t>::max());
  }
  return sets;
}

/// Rank 1 has nothing.
template <class T>
std::span<const T> share_of(const Group& group, const std::vector<T>& all, std::size_t width = 1) {
  const std::size_t cut = all.size() / width / 3 * width;
  if (group.rank() == 1) return {};
  return group.rank() == 0 ? std::span(all).first(cut) : std::span(all).subspan(cut);
}

TEST(Rows, PlacesAreThoseOfAnOrderedMap) {
  for (const std::size_t count : {0U, 1U, 12U, 13U, 100U, 30'000U}) {
    for (const Ids& ids : id_sets(count)) {
      std::map<std::int64_t, std::size_t> firsts;
      for (std::size_t i = 0; i < count; ++i) firsts.emplace(ids[i], i);
      Ids expected(count, detail::dropped);
      for (std::int64_t place = 0; const auto& [id, first] : firsts) expected[first] = place++;
      Ids places(count);
      EXPECT_EQ(detail::place_ids(ids, places), firsts.size());
      EXPECT_EQ(places, expected);
    }
  }
}

TEST(Rows, ComeInRankOrderOrById) {
  const std::vector<int> rows{10, 11, 20, 21, 30, 31, 40, 41};
  const Ids ids{7, 9, 7, -2};
  for (const int hosts : {1, 2}) {
    run_ranks(dealt(3, hosts), [&](Group& group) {
      const auto own = share_of(group, rows, 2);
      const auto in_turn = gather_rows(group, own, {.width = 2, .root = 1});
      EXPECT_EQ(in_turn, group.rank() == 1 ? rows : std::vector<int>());
      EXPECT_THAT(
          gather_rows(group, own, {.width = 2, .ids = share_of(group, ids), .root = std::nullopt}),
          ElementsAre(40, 41, 10, 11, 20, 21));
    });
  }
}

TEST(Rows, MayBeStructsAndTakeManyChunks) {
  struct Record {
    std::int64_t id;
    std::array<char, 56> text;
  };
  Ids ids = id_sets(30'000)[2];
  std::vector<Record> records;
  records.reserve(ids.size());
  for (const std::int64_t id : ids) records.push_back({id, {}});
  run_ranks(3, [&](Group& group) {
    const auto whole = gather_rows(group, share_of(group, records), {.ids = share_of(group, ids)});
    EXPECT_EQ(whole.size(), group.rank() == 0 ? 24'000 : 0);
    EXPECT_EQ(std::ranges::adjacent_find(whole, std::greater_equal(), &Record::id), whole.end());
  });
}

TEST(Rows, PassBackSumsOverRanksAndGivesRepeatsZero) {
  run_ranks(2, [](Group& group) {
    const Ids ids = group.rank() == 0 ? Ids{2, 0} : Ids{1, 2, 3};
    detail::RowPlan plan(group, {ids.size(), ids, std::nullopt, 4}, {});
    std::vector<double> whole{1, 2, 3, 4};
    for (double& value : whole) value *= group.rank() == 0 ? 1 : 10;
    std::vector<double> own(ids.size(), -1);
    plan.pass_back(std::span(whole), std::span(own), 1);
    EXPECT_EQ(own, (group.rank() == 0 ? std::vector{33.0, 11.0} : std::vector{22.0, 0.0, 44.0}));
  });
}

TEST(Rows, BadDataReachesEveryRankAndLeavesTheGroupUsable) {
  run_ranks(2, [](Group& group) {
    const Ids ids{group.rank(), 4};
    const auto missing = thrown_by<std::invalid_argument>(
        [&] { gather_rows(group, std::span(ids), {.ids = ids, .expect = 5}); });
    EXPECT_THAT(missing.what(), HasSubstr("2 are missing (2, 3)"));

    const std::vector<double> scores{1, group.rank() == 1 ? std::nan("") : 2};
    const auto select = [&] { top_k(group, std::span(scores), ids, 1); };
    const auto ragged = [&] {
      gather_rows(group, std::span(ids).first(group.rank() == 1 ? 1 : 2), {.width = 2});
    };
    if (group.rank() == 1) {
      EXPECT_THAT(thrown_by<std::invalid_argument>(select).what(), HasSubstr("id 4 is NaN"));
      EXPECT_THAT(thrown_by<std::invalid_argument>(ragged).what(), HasSubstr("width 2"));
    } else {
      EXPECT_THAT(thrown_by<RemoteError>(select).what(), HasSubstr("id 4 is NaN"));
      EXPECT_THAT(thrown_by<RemoteError>(ragged).ranks(), ElementsAre(1));
    }
    EXPECT_THAT(gather_rows(group, std::span<const float>()), IsEmpty());
  });
}

TEST(Rows, OfDifferentWidthsAreAMismatch) {
  run_ranks(2, [](Group& group) {
    const std::vector<float> rows(6);
    const std::size_t width = group.rank() == 0 ? 2 : 3;
    const auto error =
        thrown_by<MismatchError>([&] { gather_rows(group, std::span(rows), {.width = width}); });
    EXPECT_THAT(error.what(), HasSubstr("float32[*, 3]"));
  });
}

TEST(TopK, EqualsSortingEachIdsHighestScore) {
  for (const Ids& ids : id_sets(6000)) {
    Ids scores;
    std::map<std::int64_t, std::int64_t> highest;
    for (const std::int64_t id : ids) {
      scores.push_back((std::int64_t{1} << 62) + (std::ssize(scores) * 7919 % 501));
      highest[id] = std::max(highest[id], scores.back());
    }
    std::vector<Scored<std::int64_t>> sorted;
    sorted.reserve(highest.size());
    for (const auto& [id, score] : highest) sorted.push_back({score, id});
    std::ranges::sort(sorted, {}, [](auto each) { return std::pair(-each.score, each.id); });
    run_ranks(3, [&](Group& group) {
      for (const std::size_t k : {0U, 3U, 700U, 10'000U}) {
        auto expected = sorted;
        expected.resize(std::min(k, sorted.size()));
        EXPECT_EQ(top_k(group, share_of(group, scores), share_of(group, ids), k), expected);
      }
    });
  }
}

}  // namespace
}  // namespace instep::test
