// The wording of failures, and of lost and late ranks, with no ranks running.
#include <gmock/gmock.h>

#include <typeinfo>

#include "call/wire.hpp"
#include "diagnosis/absence.hpp"
#include "diagnosis/words.hpp"
#include "rank_reports.hpp"

namespace instep::detail {
namespace {

using testing::ElementsAre;
using testing::EndsWith;
using testing::HasSubstr;
using testing::IsEmpty;
using Kind = Failure::Kind;

TEST(Words, ARankOfASubgroupAlsoGetsItsNumberInTheJob) {
  EXPECT_EQ(rank_name(1, 1), "rank 1");
  EXPECT_EQ(rank_name(1, 3), "rank 1 (rank 3 of the job)");
  EXPECT_EQ(quoted_group("default[0, 2]"), "group \"default[0, 2]\"");
}

TEST(Words, AListIsCutAfterEightNames) {
  const std::string eight = "rank 0, rank 1, rank 2, rank 3, rank 4, rank 5, rank 6, rank 7";
  EXPECT_EQ(list_of({}), "");
  EXPECT_EQ(rank_list({4}), "rank 4");
  EXPECT_EQ(rank_list(first_ranks(8)), eight);
  EXPECT_EQ(rank_list(first_ranks(9)), eight + " and 1 more");
  EXPECT_EQ(rank_list(first_ranks(1000)), eight + " and 992 more");
}

TEST(Words, ADurationIsRoundedToTenthsOfSecondsOrOfMinutes) {
  for (const auto& [seconds, text] : {std::pair{0.0, "0 s"},
                                      {0.06, "0.1 s"},
                                      {2.24, "2.2 s"},
                                      {9.96, "10 s"},
                                      {119.9, "119.9 s"},
                                      {120, "2 min"},
                                      {150, "2.5 min"},
                                      {1e9, "16666666.7 min"}}) {
    EXPECT_EQ(duration_text(seconds), text);
  }
}

TEST(Words, ATableAlignsRaggedRowsAndEndsNoLineWithSpaces) {
  EXPECT_EQ(table({}), "");
  EXPECT_EQ(table({{"a", "bbb", "c"}, {"dddd"}, {"e", "", "f"}, {"g", "h", ""}, {}}), R"(
  a      bbb   c
  dddd
  e            f
  g      h
)");
}

template <class E>
void expect_round_trip(Kind kind) {
  Failure failure = Failure::of(E("why", {3, 1}));
  EXPECT_EQ(failure.kind, kind);
  failure.call = 7;
  failure.groups = {11, 12};
  const Failure received = wire::decode<Failure>(wire::encode(failure)).value();
  EXPECT_EQ(received.call, 7);
  EXPECT_THAT(received.groups, ElementsAre(11, 12));
  EXPECT_THAT([&] { received.raise(); }, testing::Throws<Error>(testing::Truly([](const Error& e) {
                return typeid(e) == typeid(E) && std::string(e.what()) == "why" &&
                       e.ranks() == std::vector{3, 1};
              })));
}

TEST(Failure, ReachesAnotherRankAsTheSameError) {
  expect_round_trip<Error>(Kind::other);
  expect_round_trip<MismatchError>(Kind::mismatch);
  expect_round_trip<PeerLostError>(Kind::peer_lost);
  expect_round_trip<DeadlockError>(Kind::deadlock);
  expect_round_trip<TimeoutError>(Kind::timeout);
}

TEST(Failure, ThatIsCutShortIsNotRead) {
  const std::string bytes = wire::encode(Failure::of(TimeoutError("why", {1})));
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_FALSE(wire::decode<Failure>(bytes.substr(0, size))) << size;
  }
}

Departure departure(int rank, int job_rank, const std::string& how) {
  return {.rank = rank, .job_rank = job_rank, .how = how};
}

std::vector<PeerState> peers(const std::vector<int>& ranks) {
  std::vector<PeerState> states;
  states.reserve(ranks.size());
  for (const int rank : ranks) states.push_back({.rank = rank, .job_rank = rank});
  return states;
}

TEST(Absence, ALossSaysHowEachRankWentAndBlamesItsRankInTheGroup) {
  const Failure failure =
      explain_loss(waiting_rank(0, 4),
                   {departure(1, 1, "was killed by SIGKILL"), departure(2, 6, "left the group")});
  EXPECT_EQ(failure.kind, Kind::peer_lost);
  EXPECT_THAT(failure.ranks, ElementsAre(1, 2));
  EXPECT_EQ(failure.message,
            "lost rank 1, rank 2 (rank 6 of the job) while rank 0 (rank 4 of the job) was in "
            "barrier() of group \"default\" at train.py:9\n"
            "rank 1 was killed by SIGKILL\n"
            "rank 2 (rank 6 of the job) left the group");
}

TEST(Absence, ALossOfManyBlamesAllAndTellsOfFour) {
  std::vector<Departure> gone;
  for (const int rank : first_ranks(10)) gone.push_back(departure(rank, rank, "died"));
  const Failure failure = explain_loss(waiting_rank(10, 10, ""), gone);
  EXPECT_EQ(failure.ranks, first_ranks(10));
  EXPECT_THAT(failure.message,
              EndsWith("rank 7 and 2 more while rank 10 was in barrier() of group \"default\"\n"
                       "rank 0 died\nrank 1 died\nrank 2 died\nrank 3 died"));
}

TEST(Absence, ATimeoutSaysWhatEachLateRankIsDoing) {
  Report running;
  running.last_call = "all_reduce(sum, float32[4])";
  running.last_group = "pair";
  running.seconds_since_call = 150;
  running.waits = {wait_for({0}, WaitMode::background)};
  Report blocked = running;
  blocked.waits.push_back(wait_for_any({0}));
  blocked.waits.back().site = "eval.py:3";
  blocked.waits.back().seconds = 1.5;

  std::vector<PeerState> late = peers({1, 2, 3, 4, 5, 6});
  late[0].stopped = true;
  late[1].silent = true;
  late[0].report = late[1].report = late[4].report = running;  // Stale in the first two.
  late[3].report = Report();
  late[5].report = blocked;
  const Failure failure = explain_timeout(waiting_rank(0, 0), 30, late);
  EXPECT_EQ(failure.kind, Kind::timeout);
  EXPECT_THAT(failure.ranks, ElementsAre(1, 2, 3, 4, 5, 6));
  EXPECT_EQ(failure.message,
            "the timeout of 30 s ran out while rank 0 waited for rank 1, rank 2, rank 3, rank 4, "
            "rank 5, rank 6 in barrier() of group \"default\" at train.py:9\n"
            "  rank 1   is stopped (by a signal or a debugger)\n"
            "  rank 2   does not answer: it is stopped, or its host is cut off\n"
            "  rank 3   has not arrived\n"
            "  rank 4   is running, and has made no call yet\n"
            "  rank 5   is running; its last call, all_reduce(sum, float32[4]) of group \"pair\", "
            "began 2.5 min ago\n"
            "  rank 6   has waited 1.5 s in recv() of group \"default\" at eval.py:3");
}

TEST(Absence, ATimeoutWithNobodyLateBlamesNobody) {
  const Failure failure = explain_timeout(waiting_rank(1, 1, ""), 0.5, {});
  EXPECT_THAT(failure.ranks, IsEmpty());
  EXPECT_EQ(failure.message,
            "the timeout of 0.5 s ran out while rank 1 waited for its data in barrier() of group "
            "\"default\"");
}

TEST(Absence, ATimeoutOfManyBlamesAllAndTellsOfSixteen) {
  const Failure failure = explain_timeout(waiting_rank(40, 40), 1, peers(first_ranks(40)));
  EXPECT_EQ(failure.ranks, first_ranks(40));
  EXPECT_THAT(failure.message, HasSubstr("rank 7 and 32 more in barrier()"));
  EXPECT_THAT(failure.message, EndsWith("\n  rank 15   has not arrived"));
}

TEST(Absence, ADelaySaysThatTheWaitGoesOn) {
  std::vector<PeerState> late = peers({1});
  late[0].job_rank = 3;
  EXPECT_EQ(explain_delay(waiting_rank(0, 0), 240, late),
            "rank 0 has waited 4 min for rank 1 (rank 3 of the job) in barrier() of group "
            "\"default\" at train.py:9, and waits on\n"
            "  rank 1 (rank 3 of the job)   has not arrived");
}

}  // namespace
}  // namespace instep::detail
