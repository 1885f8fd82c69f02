// Explaining calls that do not fit together, with no ranks running.
#include <gmock/gmock.h>

#include "call/wire.hpp"
#include "diagnosis/mismatch.hpp"
#include "rank_reports.hpp"

namespace instep::detail {
namespace {

using testing::ElementsAre;
using testing::EndsWith;
using testing::HasSubstr;
using testing::IsEmpty;
using Kind = Failure::Kind;

/// A rank's call, and where it made it.
struct Made {
  Call call;
  Site site = {.text = "a.py:1"};
};

Made at(const std::string& site, const Call& call) { return {call, {.text = site}}; }

Made in_backward(const Call& call) { return {call, {.text = "a.py:1", .in_backward = true}}; }

/// Nothing reads or writes it.
std::span<float> floats(std::size_t count) {
  static std::array<float, 64> memory{};
  return std::span(memory).first(count);
}

CallOptions labelled(const std::string& label) { return CallOptions().with_label(label); }

Call barrier() { return barrier_call({}); }

Call sum(std::size_t count, const std::string& label = "") {
  return all_reduce_call(floats(count), Op::sum, labelled(label));
}

Call gather_from_three(std::size_t count, const std::string& label = "") {
  return all_gather_call(floats(count), floats(3 * count), labelled(label));
}

Call exchange(const std::vector<std::size_t>& sends, const std::vector<std::size_t>& expects) {
  const auto room = [](const auto& counts) {
    return floats(std::reduce(counts.begin(), counts.end()));
  };
  return all_to_all_call(ConstBlocks(room(sends), sends), Blocks(room(expects), expects), {});
}

Failure mismatch_of(const std::vector<std::optional<Made>>& calls,
                    std::vector<int> job_ranks = {}) {
  std::vector<std::optional<CallDescription>> descriptions;
  for (const auto& made : calls) {
    const Position me{static_cast<int>(descriptions.size()), static_cast<int>(calls.size())};
    descriptions.emplace_back();
    if (!made) continue;
    // As it reaches the other ranks.
    descriptions.back() =
        wire::decode<CallDescription>(wire::encode(description_of(made->call, me, made->site)));
  }
  if (job_ranks.empty()) job_ranks = first_ranks(calls.size());
  return explain_mismatch("default", 7, descriptions, job_ranks);
}

TEST(Mismatch, ListsRanksByCallAndSiteAndBlamesTheMinority) {
  const Failure failure =
      mismatch_of({Made{sum(5)}, Made{sum(4)}, at("b.py:2", sum(4)), std::nullopt, Made{sum(4)}});
  EXPECT_EQ(failure.kind, Kind::mismatch);
  EXPECT_EQ(failure.call, 7);
  EXPECT_THAT(failure.ranks, ElementsAre(0));
  EXPECT_EQ(failure.message, R"(ranks disagree at call 7 of group "default"
  rank 0           all_reduce(sum, float32[5])   a.py:1
  rank 1, rank 4   all_reduce(sum, float32[4])   a.py:1
  rank 2           all_reduce(sum, float32[4])   b.py:2
  rank 3           has not arrived)");
}

TEST(Mismatch, TheSameCallAtTwoSitesIsOneSideAndATieGoesToTheLowestRank) {
  EXPECT_THAT(mismatch_of({Made{sum(5)}, at("b", sum(4)), at("c", sum(4))}).ranks, ElementsAre(0));
  EXPECT_THAT(mismatch_of({Made{sum(1)}, Made{sum(2)}, Made{sum(2)}, Made{sum(1)}}).ranks,
              ElementsAre(1, 2));
  EXPECT_THAT(mismatch_of({std::nullopt, Made{sum(1)}, Made{sum(2)}, Made{sum(3)}}).ranks,
              ElementsAre(2, 3));
}

TEST(Mismatch, InASubgroupBlamesTheRankInTheGroupAndNamesBoth) {
  const Failure failure = mismatch_of({Made{sum(4)}, Made{sum(5)}}, {0, 3});
  EXPECT_THAT(failure.ranks, ElementsAre(1));
  EXPECT_THAT(failure.message,
              EndsWith("\n  rank 1 (rank 3 of the job)   all_reduce(sum, float32[5])   a.py:1"));
}

TEST(Mismatch, WithNoDescriptionBlamesNobody) {
  const Failure failure = mismatch_of({std::nullopt, std::nullopt});
  EXPECT_THAT(failure.ranks, IsEmpty());
  EXPECT_THAT(failure.message, EndsWith("\"default\"\n  rank 0, rank 1   has not arrived"));
}

TEST(Mismatch, ShowsWhatIsUnderALabelOnlyIfTheLabelsAreAlike) {
  EXPECT_THAT(mismatch_of({Made{sum(4, "mean()")}, Made{sum(5, "count()")}}).message, EndsWith(R"(
  rank 0   mean()    a.py:1
  rank 1   count()   a.py:1)"));
  EXPECT_THAT(mismatch_of({Made{sum(4, "mean()")}, Made{sum(5, "mean()")}}).message, EndsWith(R"(
  rank 0   mean(): all_reduce(sum, float32[4])   a.py:1
  rank 1   mean(): all_reduce(sum, float32[5])   a.py:1)"));
}

TEST(Mismatch, HintsAtFewerBatchesOrAtALoneBackward) {
  const std::string fewer =
      " may have had fewer batches; instep.Loader gives all ranks the same number.";
  const Made training = in_backward(sum(4));
  EXPECT_THAT(mismatch_of({Made{sum(4)}, Made{barrier()}}).message, EndsWith("\nrank 1" + fewer));
  EXPECT_THAT(mismatch_of({Made{sum(1, "barrier()")}, Made{sum(4)}}).message,
              EndsWith("\nrank 0" + fewer));
  EXPECT_THAT(mismatch_of({training, Made{sum(1)}, training}).message,
              EndsWith("\nrank 1" + fewer));
  EXPECT_THAT(
      mismatch_of({Made{sum(1)}, training}).message,
      EndsWith("\nonly rank 1 called backward(); under DDP every rank must. Or rank 0" + fewer));
  EXPECT_THAT(mismatch_of({training, in_backward(sum(5))}).message, EndsWith("a.py:1"));
  EXPECT_THAT(mismatch_of({Made{barrier()}, Made{barrier_call(labelled("save"))}}).message,
              EndsWith("a.py:1"));
}

TEST(Mismatch, HintsAtDdpsBuffersIfOnlySomeRanksBroadcast) {
  const Made buffers{broadcast_call(floats(4), 0, {})};
  EXPECT_THAT(mismatch_of({buffers, Made{barrier()}}).message,
              HasSubstr("\nif rank 0 called a DDP model there"));
  EXPECT_THAT(mismatch_of({buffers, Made{broadcast_call(floats(4), 1, {})}}).message,
              EndsWith("a.py:1"));
}

TEST(Mismatch, BlamesTheSenderOfABlockThatIsNotExpected) {
  const Failure failure = mismatch_of(
      {Made{exchange({1, 2, 3}, {1, 4, 5})}, std::nullopt, Made{exchange({6, 9, 1}, {3, 9, 1})}});
  EXPECT_THAT(failure.ranks, ElementsAre(2));
  EXPECT_EQ(failure.message, R"(ranks disagree at call 7 of group "default"
  rank 0, rank 2   all_to_all(float32)   a.py:1
  rank 1           has not arrived
rank 2 sends float32[6] to rank 0, which expects float32[5].)");
}

TEST(Mismatch, TellsOfFourBlocksAndBlamesEverySender) {
  const Failure failure =
      mismatch_of({Made{exchange({1, 2, 2}, {1, 3, 3})}, Made{exchange({2, 1, 2}, {3, 1, 3})},
                   Made{exchange({2, 2, 1}, {3, 3, 1})}});
  EXPECT_THAT(failure.ranks, ElementsAre(0, 1, 2));
  EXPECT_THAT(failure.message, EndsWith(R"(a.py:1
rank 0 sends float32[2] to rank 1, which expects float32[3].
rank 0 sends float32[2] to rank 2, which expects float32[3].
rank 1 sends float32[2] to rank 0, which expects float32[3].
rank 1 sends float32[2] to rank 2, which expects float32[3].)"));
}

TEST(Mismatch, OfEqualBlocksBlamesTheRarerSize) {
  const Made usual{gather_from_three(4)};
  EXPECT_THAT(mismatch_of({Made{gather_from_three(5)}, usual, usual}).ranks, ElementsAre(0));
}

TEST(Mismatch, OfEqualBlocksBlamesTheRarerSizeWhateverTheSites) {
  EXPECT_THAT(mismatch_of({Made{gather_from_three(5)}, at("b", gather_from_three(4)),
                           at("c", gather_from_three(4))})
                  .ranks,
              ElementsAre(0));
}

TEST(Mismatch, OfEqualBlocksBlamesTheRarerSizeUnderALabel) {
  const Made usual{gather_from_three(4, "scores")};
  const Failure failure = mismatch_of({usual, usual, Made{gather_from_three(5, "scores")}});
  EXPECT_THAT(failure.ranks, ElementsAre(2));
  EXPECT_THAT(failure.message, HasSubstr("scores: all_gather(float32[5])"));
}

TEST(Mismatch, OfAMessageShowsTheSenderFirstAndBlamesBothEnds) {
  const MessageEnd sender{.rank = 2, .job_rank = 5, .call = "send(int32[1])", .site = "a.py:1"};
  const MessageEnd receiver{.rank = 0, .job_rank = 0, .call = "recv(int8[1])", .site = ""};
  const Failure failure = explain_message_mismatch("pair", sender, receiver);
  EXPECT_EQ(failure.kind, Kind::mismatch);
  EXPECT_THAT(failure.ranks, ElementsAre(0, 2));
  EXPECT_EQ(failure.message, R"x(a message does not fit its receive in group "pair"
  rank 2 (rank 5 of the job)   send(int32[1])   a.py:1
  rank 0                       recv(int8[1]))x");
  EXPECT_THAT(explain_message_mismatch("pair", sender, sender).ranks, ElementsAre(2));
}

}  // namespace
}  // namespace instep::detail
