#include "membership/membership.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>

namespace instep::test {
namespace {

using detail::CheckIn;
using detail::MemberIds;
using detail::Membership;

class MemoryKeys final : public detail::KeyStore {
 public:
  std::optional<std::string> get(const std::string& key) override {
    const auto found = keys_.find(key);
    return found == keys_.end() ? std::nullopt : std::optional(found->second);
  }
  bool create(const std::string& key, const std::string& value) override {
    return keys_.emplace(key, value).second;
  }

 private:
  std::map<std::string, std::string> keys_;
};

/// Two hosts of two ranks that have begun.
class StartedJob {
 public:
  StartedJob() {
    for (const char* id : {"b-1", "a-0", "b-0", "a-1"}) {
      EXPECT_FALSE(process(id).latest());
      process(id).request(detail::from_the_top);
      process(id).start(4);
    }
    first = process("a-0").latest().value_or(detail::View());
  }

  [[nodiscard]] Membership process(const std::string& id) const { return {keys_, id}; }

  /// The next view's members as `id` sees them after checking in; none while it must wait.
  [[nodiscard]] MemberIds next(const std::string& id, const CheckIn& own = {},
                               bool late = false) const {
    process(id).check_in(first, own);
    return process(id).decide(first, late).value_or(detail::View()).members;
  }

  detail::View first;

 private:
  std::shared_ptr<MemoryKeys> keys_ = std::make_shared<MemoryKeys>();
};

TEST(Membership, ALivingMemberIsAwaitedAndADeadOneIsNot) {
  const StartedJob job;
  EXPECT_EQ(job.first.members, (MemberIds{"a-0", "a-1", "b-0", "b-1"}));
  job.process("launcher").note_gone("a-0", "was killed");
  EXPECT_EQ(job.next("a-1", {}, true), MemberIds());
  EXPECT_EQ(job.next("b-0", {}, true), MemberIds());
  EXPECT_EQ(job.next("b-1"), (MemberIds{"a-1", "b-0", "b-1"}));
}

TEST(Membership, AHostThatNoLauncherReportsIsLostWhole) {
  const StartedJob job;
  EXPECT_EQ(job.next("a-0", {.accused = {"b-0"}}), MemberIds());
  EXPECT_EQ(job.next("a-1", {.accused = {"b-0"}}), MemberIds());
  EXPECT_EQ(job.next("a-1", {}, true), (MemberIds{"a-0", "a-1"}));
}

TEST(Membership, OfTwoSidesOfABrokenLinkOneGoesOn) {
  const StartedJob job;
  EXPECT_EQ(job.next("a-0", {.accused = {"b-0"}}), MemberIds());
  EXPECT_EQ(job.next("b-1", {.accused = {"a-1"}}), MemberIds());
  EXPECT_EQ(job.next("b-0", {.accused = {"a-1"}}), (MemberIds{"b-0", "b-1"}));
  EXPECT_EQ(job.next("a-1", {.accused = {"b-0"}}), (MemberIds{"b-0", "b-1"}));
}

TEST(Membership, ADeathOnEachHostIsNoBrokenLink) {
  const StartedJob job;
  for (const char* id : {"a-1", "b-0"}) job.process("launcher").note_gone(id, "was killed");
  EXPECT_EQ(job.next("a-0", {.accused = {"b-0"}}), MemberIds());
  EXPECT_EQ(job.next("b-1", {.accused = {"a-1"}}), (MemberIds{"a-0", "b-1"}));
}

TEST(Membership, AMemberThatOnlySawADeathFirstStays) {
  const StartedJob job;
  job.process("launcher").note_gone("b-1", "was killed");
  EXPECT_EQ(job.next("a-0", {.accused = {"b-1"}}), MemberIds());
  EXPECT_EQ(job.next("a-1", {.accused = {"a-0"}}), MemberIds());
  EXPECT_EQ(job.next("b-0"), (MemberIds{"a-0", "a-1", "b-0"}));
}

TEST(Membership, NewcomersJoinOnlyTheirLoopAndOnlyIfAllAreBetweenSteps) {
  for (const bool all_admit : {true, false}) {
    const StartedJob job;
    for (const char* id : {"c-0", "c-1", "c-2"}) job.process(id).request(id[2] == '1' ? 7 : 2);
    job.process("launcher").note_gone("c-2", "was killed");
    EXPECT_EQ(job.process("a-0").candidates(job.first, 2), MemberIds{"c-0"});
    for (const char* id : {"a-0", "a-1", "b-0"})
      EXPECT_EQ(job.next(id, {.admits_to = 2}), MemberIds());
    EXPECT_EQ(job.next("b-1", {.admits_to = all_admit ? 2 : 0}).back(), all_admit ? "c-0" : "b-1");
  }
}

TEST(Membership, ANewGenerationBeginsOnlyWhenNobodyIsLeft) {
  const StartedJob job;
  job.process("c-0").request(detail::from_the_top);
  for (const std::string& id : job.first.members) {
    job.process("c-0").start(1);
    EXPECT_FALSE(job.process("c-0").view(1));
    job.process("launcher").note_gone(id, "was killed");
  }
  job.process("c-0").start(1);
  const detail::View next = job.process("c-0").latest().value_or(detail::View());
  EXPECT_EQ(next.members, MemberIds{"c-0"});
  EXPECT_EQ(next.generation, 1);
}

/// Each member is before call 5's barrier (10), in it (11), or has returned (12).
TEST(Membership, SurvivorsAllCommitOrAllRepeat) {
  for (unsigned seed = 0; seed < 500; ++seed) {
    std::mt19937 random(seed);
    const StartedJob job;
    MemberIds order = job.first.members;
    std::ranges::shuffle(order, random);
    const auto least = static_cast<detail::CallProgress>(10 + (random() % 2));
    const std::size_t deaths = 1 + (random() % 3);
    std::map<std::string, detail::CallProgress> survivors;
    for (std::size_t at = 0; const std::string& id : order) {
      if (at++ < deaths) job.process("launcher").note_gone(id, "was killed");
      if (at > deaths) survivors[id] = least + static_cast<detail::CallProgress>(random() % 2);
    }
    MemberIds members;
    for (const auto& [id, progress] : survivors) members = job.next(id, {.progress = progress});
    ASSERT_EQ(members.size(), survivors.size());
    const detail::View view = job.process("launcher").latest().value_or(detail::View());
    std::map<bool, int> verdicts;
    for (const auto& [id, progress] : survivors)
      ++verdicts[progress == 12 || view.commits(progress)];
    EXPECT_EQ(verdicts.size(), 1U) << seed;
  }
}

}  // namespace
}  // namespace instep::test
