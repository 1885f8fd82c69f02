// From facts about the ranks to verdicts and messages, with no ranks running.
#include <gmock/gmock.h>

#include <numeric>
#include <random>
#include <typeinfo>

#include "call/wire.hpp"
#include "diagnosis/absence.hpp"
#include "diagnosis/deadlock.hpp"
#include "diagnosis/mismatch.hpp"
#include "diagnosis/words.hpp"

namespace instep::detail {
namespace {

using testing::ElementsAre;
using testing::EndsWith;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;
using Kind = Failure::Kind;

std::vector<int> first_ranks(std::size_t count) {
  std::vector<int> ranks(count);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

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

/// Differs from the rank, and falls as it rises, so that a mix-up of the two shows.
std::uint64_t process_of(int rank) { return static_cast<std::uint64_t>(1000 - rank); }

Identity identity_of(int rank) { return {.process = process_of(rank), .job_rank = rank}; }

WaitReport wait_for(const std::vector<int>& ranks, WaitMode mode = WaitMode::blocking) {
  WaitReport wait;
  for (const int rank : ranks) wait.awaited.push_back(identity_of(rank));
  wait.mode = mode;
  wait.group = 5;
  wait.group_name = "default";
  wait.call = "barrier()";
  return wait;
}

WaitReport wait_for_any(const std::vector<int>& ranks) {
  WaitReport wait = wait_for(ranks);
  wait.any = true;
  wait.call = "recv()";
  return wait;
}

Waiting waiting_rank(int rank, int job_rank, const std::string& site = "train.py:9") {
  return {
      .rank = rank, .job_rank = job_rank, .group = "default", .call = "barrier()", .site = site};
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

/// From each rank's waits.
Reports reports_of(const std::vector<std::vector<WaitReport>>& waits) {
  Reports reports;
  for (int rank = 0; const auto& own : waits) {
    Report& report = reports[process_of(rank)];
    report.identity = identity_of(rank++);
    report.waits = own;
  }
  return reports;
}

std::vector<int> cycle_in(const Reports& reports, int rank = 0) {
  const auto found = find_deadlock(reports, process_of(rank));
  return found ? found->cycle : std::vector<int>();
}

TEST(FindDeadlock, ARankThatRunsOrHasNoReportEndsAChain) {
  EXPECT_FALSE(find_deadlock({}, process_of(0)));
  EXPECT_THAT(cycle_in(reports_of({{wait_for({1})}, {wait_for({2})}, {}})), IsEmpty());
  EXPECT_THAT(cycle_in(reports_of({{wait_for({1})}, {wait_for({2})}})), IsEmpty());
  EXPECT_THAT(cycle_in(reports_of({{wait_for({1})}, {wait_for({})}})), IsEmpty());
}

TEST(FindDeadlock, ARankMayWaitForItself) {
  EXPECT_THAT(cycle_in(reports_of({{wait_for({0})}})), ElementsAre(0));
}

TEST(FindDeadlock, OneRunningRankEndsAWaitForAnyButNotAWaitForAll) {
  EXPECT_THAT(cycle_in(reports_of({{wait_for_any({1, 2})}, {wait_for({0})}, {}})), IsEmpty());
  EXPECT_THAT(cycle_in(reports_of({{wait_for({1, 2})}, {wait_for({0})}, {}})), ElementsAre(0, 1));
}

TEST(FindDeadlock, OnlyWaitsThatHoldUpTheUserCount) {
  const auto cycle_with = [](const std::vector<WaitReport>& waits) {
    return cycle_in(reports_of({{wait_for({1})}, waits}));
  };
  EXPECT_THAT(cycle_with({wait_for({0}, WaitMode::background)}), IsEmpty());
  EXPECT_THAT(cycle_with({wait_for({0}, WaitMode::presumed)}), ElementsAre(0, 1));
  EXPECT_THAT(cycle_with({wait_for({0}), wait_for({2}, WaitMode::background)}), ElementsAre(0, 1));
  EXPECT_THAT(cycle_with({wait_for({0}), wait_for({2})}), IsEmpty());
}

TEST(FindDeadlock, AFreeThreadOnTheCycleMakesItUncertain) {
  Reports reports = reports_of({{wait_for({1})}, {wait_for({0})}, {wait_for({0})}});
  reports.at(process_of(2)).has_free_thread = true;
  EXPECT_TRUE(find_deadlock(reports, process_of(0)).value().certain);
  reports.at(process_of(1)).has_free_thread = true;
  EXPECT_FALSE(find_deadlock(reports, process_of(0)).value().certain);
}

TEST(FindDeadlock, TheMessageShowsTheWayToTheCycleAndBlamesOnlyTheCycle) {
  WaitReport in_pair = wait_for_any({1});
  in_pair.group = 6;
  in_pair.group_name = "pair";
  in_pair.site = "train.py:4";
  const Reports reports =
      reports_of({{wait_for_any({1, 2})}, {wait_for({2, 4})}, {in_pair}, {wait_for({0})}, {}});
  const Failure failure = find_deadlock(reports, process_of(0)).value().explain();
  EXPECT_EQ(failure.kind, Kind::deadlock);
  EXPECT_THAT(failure.ranks, ElementsAre(1, 2));
  EXPECT_THAT(failure.groups, testing::AllOf(testing::Contains(5), testing::Contains(6)));
  EXPECT_EQ(failure.message, R"(ranks wait for each other in a cycle
  rank 0   waits for one of rank 1, rank 2   in recv() of group "default"
  rank 1   waits for rank 2, rank 4          in barrier() of group "default"
  rank 2   waits for rank 1                  in recv() of group "pair"         train.py:4
Make these calls in the same order on every rank, or one of them asynchronous.)");
}

TEST(FindDeadlock, IsConfirmedOnceEveryRankHasLookedTwiceMoreInTheSameWait) {
  const auto seen = [](std::uint64_t beat, std::uint64_t serial = 0, std::uint64_t stage = 0) {
    Reports reports = reports_of({{wait_for({1})}, {wait_for({0})}});
    reports.at(process_of(0)).waits[0].beat = beat * 10;
    WaitReport& wait = reports.at(process_of(1)).waits[0];
    wait.beat = beat;
    wait.serial = serial;
    wait.stage = stage;
    return find_deadlock(reports, process_of(0)).value();
  };
  EXPECT_TRUE(seen(4).has_waits_of(seen(3)));
  EXPECT_FALSE(seen(4).confirms(seen(3)));
  EXPECT_TRUE(seen(5).confirms(seen(3)));
  const Deadlock with_another_rank =
      find_deadlock(reports_of({{wait_for({2})}, {}, {wait_for({0})}}), process_of(0)).value();
  for (const Deadlock& other : {seen(9, 1, 0), seen(9, 0, 1), with_another_rank}) {
    EXPECT_FALSE(other.has_waits_of(seen(3)));
    EXPECT_FALSE(other.confirms(seen(3)));
  }
}

/// By the definition: a set of ranks is stuck if no wait of a member can end without a member.
class DeadlockReference {
 public:
  static constexpr int size = 6;
  using Set = unsigned;

  explicit DeadlockReference(Reports reports) : reports_(std::move(reports)) {}

  static bool has(Set set, int rank) { return ((set >> rank) & 1U) != 0; }

  [[nodiscard]] Set stuck(bool free_threads_help) const {
    Set all = 0;
    for (Set set = 0; set < 1U << size; ++set) {
      const auto stays = [&](int rank) {
        return !has(set, rank) || is_held_by(set, rank, free_threads_help);
      };
      if (std::ranges::all_of(first_ranks(size), stays)) all |= set;
    }
    return all;
  }

  /// The members of `within` that `from` waits for, directly or through other members.
  [[nodiscard]] Set reached(int from, Set within) const {
    Set set = 0;
    for (int step = 0; step < size * size; ++step) {
      const int rank = step % size;
      if (rank != from && !has(set, rank)) continue;
      for (const WaitReport& wait : waits_of(rank)) set |= awaited(wait) & within;
    }
    return set;
  }

 private:
  static Set awaited(const WaitReport& wait) {
    Set set = 0;
    for (const Identity& peer : wait.awaited) set |= 1U << peer.job_rank;
    return set;
  }

  [[nodiscard]] std::vector<WaitReport> waits_of(int rank) const {
    if (!reports_.contains(process_of(rank))) return {};
    auto waits = reports_.at(process_of(rank)).waits;
    std::erase_if(waits, [](const auto& wait) { return wait.mode == WaitMode::background; });
    return waits;
  }

  [[nodiscard]] bool is_held_by(Set set, int rank, bool free_threads_help) const {
    const auto waits = waits_of(rank);
    if (waits.empty() || (free_threads_help && reports_.at(process_of(rank)).has_free_thread)) {
      return false;
    }
    return std::ranges::all_of(waits, [&](const WaitReport& wait) {
      return (awaited(wait) & set) != 0 && (!wait.any || (awaited(wait) & ~set) == 0);
    });
  }

  Reports reports_;
};

Reports random_reports(std::mt19937& random) {
  const auto one_in = [&](unsigned chances) { return random() % chances == 0; };
  std::vector<std::vector<WaitReport>> waits(DeadlockReference::size);
  for (auto& own : waits) {
    while (own.empty() ? !one_in(10) : one_in(4)) {
      std::vector<int> ranks = first_ranks(DeadlockReference::size);
      std::erase_if(ranks, [&](int) { return !one_in(3); });
      own.push_back(one_in(3) ? wait_for_any(ranks) : wait_for(ranks));
      if (one_in(5)) own.back().mode = one_in(2) ? WaitMode::background : WaitMode::presumed;
    }
  }
  Reports reports = reports_of(waits);
  for (auto& [process, report] : reports) report.has_free_thread = one_in(5);
  std::erase_if(reports, [&](const auto&) { return one_in(20); });
  return reports;
}

TEST(FindDeadlock, AgreesWithTheDefinitionOnRandomWaits) {
  using Reference = DeadlockReference;
  std::map<std::optional<bool>, int> verdicts;
  for (unsigned seed = 0; seed < 500; ++seed) {
    std::mt19937 random(seed);
    const Reports reports = random_reports(random);
    const Reference reference(reports);
    const Reference::Set surely = reference.stuck(true);
    const Reference::Set perhaps = reference.stuck(false);
    for (const int rank : first_ranks(Reference::size)) {
      SCOPED_TRACE("seed " + std::to_string(seed) + ", rank " + std::to_string(rank));
      const auto found = find_deadlock(reports, process_of(rank));
      ++verdicts[found ? std::optional(found->certain) : std::nullopt];
      ASSERT_EQ(found.has_value(), Reference::has(perhaps, rank));
      if (!found) continue;
      ASSERT_EQ(found->certain, Reference::has(surely, rank));

      const Reference::Set stuck = found->certain ? surely : perhaps;
      const Reference::Set reached = reference.reached(rank, stuck);
      std::vector<int> involved = first_ranks(Reference::size);
      std::erase_if(involved,
                    [&](int each) { return each != rank && !Reference::has(reached, each); });
      std::vector<int> listed;
      for (const Report& report : found->stuck) listed.push_back(report.identity.job_rank);
      ASSERT_EQ(listed, involved);
      std::erase_if(involved, [&](int each) {
        return !Reference::has(reference.reached(each, stuck), each);
      });
      ASSERT_EQ(found->cycle, involved);
      ASSERT_THAT(found->cycle, Not(IsEmpty()));
    }
  }
  EXPECT_THAT(verdicts, testing::AllOf(testing::SizeIs(3),
                                       testing::Each(testing::Pair(testing::_, testing::Gt(200)))));
}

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

// with_rarer_details counts the ranks of one site, not of one size, and so blames 1 and 2.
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
