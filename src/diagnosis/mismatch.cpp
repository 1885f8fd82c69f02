#include "diagnosis/mismatch.hpp"

#include <algorithm>
#include <set>

#include "call/digest.hpp"
#include "call/summary.hpp"
#include "diagnosis/words.hpp"

namespace instep::detail {
namespace {

using Descriptions = std::vector<std::optional<CallDescription>>;

/// Ranks that made the same call at the same place.
struct Cohort {
  const CallDescription* description;
  std::vector<int> ranks;
};

/// A label stands for the details, which may rightly differ, unless `by_details`.
std::vector<Cohort> cohorts_of(const Descriptions& descriptions, bool by_details) {
  std::vector<Cohort> cohorts;
  for (int rank = 0; const auto& description : descriptions) {
    if (description) {
      auto cohort = std::ranges::find_if(cohorts, [&](const Cohort& other) {
        return other.description->fingerprint == description->fingerprint &&
               other.description->site.text == description->site.text &&
               ((!by_details && !description->label.empty()) ||
                other.description->details == description->details);
      });
      if (cohort == cohorts.end()) cohort = cohorts.insert(cohort, {&*description, {}});
      cohort->ranks.push_back(rank);
    }
    ++rank;
  }
  return cohorts;
}

template <class Test>
std::vector<int> ranks_where(const std::vector<Cohort>& cohorts, Test test) {
  std::vector<int> ranks;
  for (const Cohort& cohort : cohorts) {
    if (test(*cohort.description)) {
      ranks.insert(ranks.end(), cohort.ranks.begin(), cohort.ranks.end());
    }
  }
  std::ranges::sort(ranks);
  return ranks;
}

/// The ranks outside the largest set that agrees; of equal sets, the lowest rank's is taken as
/// right.
std::vector<int> odd_ones_out(const std::vector<Cohort>& cohorts, auto CallDescription::* member) {
  std::vector<int> odd = ranks_where(cohorts, [](const CallDescription&) { return true; });
  for (const Cohort& cohort : cohorts) {
    auto others = ranks_where(cohorts, [&](const CallDescription& description) {
      return description.*member != cohort.description->*member;
    });
    if (others.size() < odd.size()) odd = std::move(others);
  }
  return odd;
}

std::string hint_for(const std::vector<Cohort>& cohorts) {
  const auto is_barrier = [](const CallDescription& description) {
    return description.operation == Operation::barrier || description.label == "barrier()";
  };
  const auto training =
      ranks_where(cohorts, [](const CallDescription& a) { return a.site.in_backward; });
  const auto others =
      ranks_where(cohorts, [](const CallDescription& a) { return !a.site.in_backward; });
  const auto resting = ranks_where(cohorts, is_barrier);
  const auto working =
      ranks_where(cohorts, [&](const CallDescription& a) { return !is_barrier(a); });
  const auto fewer_batches = [](const std::vector<int>& ranks) {
    return rank_list(ranks) +
           " may have had fewer batches; instep.Loader gives all ranks the same number.";
  };
  if (!training.empty() && !others.empty()) {
    const std::string lone =
        "only " + rank_list(training) + " called backward(); under DDP every rank must";
    if (training.size() > others.size()) return "\n" + fewer_batches(others);
    return "\n" + lone + ". Or " + fewer_batches(others);
  }
  std::string hint = resting.empty() || working.empty() ? "" : "\n" + fewer_batches(resting);
  const auto is_broadcast = [](const CallDescription& a) {
    return a.operation == Operation::broadcast && a.label.empty();
  };
  if (const auto broadcasting = ranks_where(cohorts, is_broadcast);
      !broadcasting.empty() && broadcasting.size() < others.size()) {
    hint += "\nif " + rank_list(broadcasting) +
            " called a DDP model there: that broadcasts its buffers. To evaluate on some ranks "
            "only, call model.module, or use instep.predict.";
  }
  return hint;
}

/// Adds a line for each of the first blocks whose two ends disagree, and returns their senders.
std::vector<int> explain_blocks(const Descriptions& descriptions, std::string& message) {
  constexpr int most_lines = 4;
  std::set<int> senders;
  int lines = 0;
  for (int from = 0; const auto& sender : descriptions) {
    for (const auto& sent : sender ? sender->sends : std::vector<CallDescription::Block>()) {
      const auto& receiver = descriptions.at(static_cast<std::size_t>(sent.peer));
      if (!receiver) continue;
      const auto expected =
          std::ranges::find(receiver->expects, from, &CallDescription::Block::peer);
      if (expected == receiver->expects.end() || expected->signature == sent.signature) continue;
      senders.insert(from);
      if (++lines > most_lines) continue;
      message += "\n" + rank_list({from}) + " sends " + sent.text + " to " +
                 rank_list({sent.peer}) + ", which expects " + expected->text + ".";
    }
    ++from;
  }
  return {senders.begin(), senders.end()};
}

bool has_equal_blocks(const Cohort& cohort) {
  const auto alike = [](const std::vector<CallDescription::Block>& blocks) {
    return std::ranges::all_of(
        blocks, [&](const auto& block) { return block.signature == blocks.front().signature; });
  };
  return cohort.description->operation != Operation::all_to_all &&
         alike(cohort.description->sends) && alike(cohort.description->expects);
}

}  // namespace

CallDescription description_of(const Call& call, Position me, Site site) {
  CallDescription description{.fingerprint = digest_of(call, me).fingerprint,
                              .operation = call.operation,
                              .label = call.options.label,
                              .details = describe_operation(call),
                              .site = std::move(site),
                              .sends = {},
                              .expects = {}};
  if (!sends_blocks(call.operation) && !receives_blocks(call.operation)) return description;
  for (int peer = 0; peer < me.size; ++peer) {
    if (const auto block = outgoing(call, me, peer)) {
      description.sends.push_back({peer, signature_of(*block), describe(*block)});
    }
    if (const auto block = incoming(call, me, peer)) {
      description.expects.push_back({peer, signature_of(*block), describe(*block)});
    }
  }
  return description;
}

Failure explain_mismatch(const std::string& group, std::uint64_t call,
                         const Descriptions& descriptions, const std::vector<int>& job_ranks) {
  std::vector<Cohort> cohorts = cohorts_of(descriptions, false);
  if (odd_ones_out(cohorts, &CallDescription::fingerprint).empty())
    cohorts = cohorts_of(descriptions, true);
  const auto names_of = [&](const std::vector<int>& ranks) {
    std::vector<std::string> names;
    names.reserve(ranks.size());
    for (const int rank : ranks) {
      names.push_back(rank_name(rank, job_ranks.at(static_cast<std::size_t>(rank))));
    }
    return list_of(names);
  };
  const bool one_label = std::ranges::all_of(cohorts, [&](const Cohort& cohort) {
    return cohort.description->label == cohorts[0].description->label;
  });

  std::vector<std::vector<std::string>> rows;
  for (const auto& [description, ranks] : cohorts) {
    std::string called = description->label.empty() ? description->details : description->label;
    if (one_label && !description->label.empty()) called += ": " + description->details;
    rows.push_back({names_of(ranks), called, description->site.text});
  }
  std::vector<int> absent;
  for (std::size_t rank = 0; rank < descriptions.size(); ++rank) {
    if (!descriptions[rank]) absent.push_back(static_cast<int>(rank));
  }
  if (!absent.empty()) rows.push_back({names_of(absent), "has not arrived"});

  Failure failure{.kind = Failure::Kind::mismatch,
                  .message = "ranks disagree at call " + std::to_string(call) + " of " +
                             quoted_group(group) + table(rows) + hint_for(cohorts),
                  .ranks = odd_ones_out(cohorts, &CallDescription::fingerprint),
                  .call = call};
  if (failure.ranks.empty() && !cohorts.empty()) {
    failure.ranks = explain_blocks(descriptions, failure.message);
    // Where every block is like its rank's own buffer, the ranks with the rarer buffer are at
    // fault.
    if (std::ranges::all_of(cohorts, has_equal_blocks)) {
      failure.ranks = odd_ones_out(cohorts, &CallDescription::details);
    }
  }
  return failure;
}

Failure explain_message_mismatch(const std::string& group, const MessageEnd& sender,
                                 const MessageEnd& receiver) {
  const auto row = [](const MessageEnd& end) {
    return std::vector{rank_name(end.rank, end.job_rank), end.call, end.site};
  };
  const std::set<int> ranks{sender.rank, receiver.rank};
  return {.kind = Failure::Kind::mismatch,
          .message = "a message does not fit its receive in " + quoted_group(group) +
                     table({row(sender), row(receiver)}),
          .ranks = {ranks.begin(), ranks.end()}};
}

}  // namespace instep::detail
