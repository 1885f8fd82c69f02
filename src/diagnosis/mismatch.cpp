#include "diagnosis/mismatch.hpp"

#include <algorithm>
#include <set>

#include "call/pledge.hpp"
#include "call/summary.hpp"
#include "diagnosis/words.hpp"

namespace instep::detail {
namespace {

using Accounts = std::vector<std::optional<Account>>;

/// Ranks that made the same call at the same place.
struct Camp {
  const Account* account;
  std::vector<int> ranks;
};

std::vector<Camp> camps_of(const Accounts& accounts) {
  std::vector<Camp> camps;
  for (int rank = 0; const auto& account : accounts) {
    if (account) {
      auto camp = std::ranges::find_if(camps, [&](const Camp& other) {
        return other.account->fingerprint == account->fingerprint &&
               other.account->site.text == account->site.text &&
               (!account->label.empty() || other.account->details == account->details);
      });
      if (camp == camps.end()) camp = camps.insert(camp, {&*account, {}});
      camp->ranks.push_back(rank);
    }
    ++rank;
  }
  return camps;
}

template <class Test>
std::vector<int> ranks_where(const std::vector<Camp>& camps, Test test) {
  std::vector<int> ranks;
  for (const Camp& camp : camps) {
    if (test(*camp.account)) ranks.insert(ranks.end(), camp.ranks.begin(), camp.ranks.end());
  }
  std::ranges::sort(ranks);
  return ranks;
}

/// The ranks outside the largest set that agrees; of equal sets, the lowest rank's is taken as
/// right.
std::vector<int> odd_ones_out(const std::vector<Camp>& camps) {
  std::vector<int> odd = ranks_where(camps, [](const Account&) { return true; });
  for (const Camp& camp : camps) {
    auto others = ranks_where(camps, [&](const Account& account) {
      return account.fingerprint != camp.account->fingerprint;
    });
    if (others.size() < odd.size()) odd = std::move(others);
  }
  return odd;
}

std::string hint_for(const std::vector<Camp>& camps) {
  const auto is_barrier = [](const Account& account) {
    return account.operation == Operation::barrier || account.label == "barrier()";
  };
  const auto training = ranks_where(camps, [](const Account& a) { return a.site.in_backward; });
  const auto others = ranks_where(camps, [](const Account& a) { return !a.site.in_backward; });
  const auto resting = ranks_where(camps, is_barrier);
  const auto working = ranks_where(camps, [&](const Account& a) { return !is_barrier(a); });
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
  return resting.empty() || working.empty() ? "" : "\n" + fewer_batches(resting);
}

/// Adds a line for each of the first blocks whose two ends disagree, and returns their senders.
std::vector<int> explain_blocks(const Accounts& accounts, std::string& message) {
  constexpr int most_lines = 4;
  std::set<int> senders;
  int lines = 0;
  for (int from = 0; const auto& sender : accounts) {
    for (const auto& sent : sender ? sender->sends : std::vector<Account::Block>()) {
      const auto& receiver = accounts.at(static_cast<std::size_t>(sent.peer));
      if (!receiver) continue;
      const auto expected = std::ranges::find(receiver->expects, from, &Account::Block::peer);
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

/// Where every block is like its rank's own buffer, the ranks with the rarer buffer are at fault.
std::vector<int> with_rarer_details(const std::vector<Camp>& camps) {
  const auto largest =
      std::ranges::max_element(camps, {}, [](const Camp& camp) { return camp.ranks.size(); });
  return ranks_where(camps,
                     [&](const Account& a) { return a.details != largest->account->details; });
}

bool has_equal_blocks(const Camp& camp) {
  const auto alike = [](const std::vector<Account::Block>& blocks) {
    return std::ranges::all_of(
        blocks, [&](const auto& block) { return block.signature == blocks.front().signature; });
  };
  return camp.account->operation != Operation::all_to_all && alike(camp.account->sends) &&
         alike(camp.account->expects);
}

}  // namespace

Account account_of(const Call& call, Position me, Site site) {
  Account account{.fingerprint = pledge_of(call, me).fingerprint,
                  .operation = call.operation,
                  .label = call.options.label,
                  .details = describe_operation(call),
                  .site = std::move(site),
                  .sends = {},
                  .expects = {}};
  if (!sends_blocks(call.operation) && !receives_blocks(call.operation)) return account;
  for (int peer = 0; peer < me.size; ++peer) {
    if (const auto block = outgoing(call, me, peer)) {
      account.sends.push_back({peer, signature_of(*block), describe(*block)});
    }
    if (const auto block = incoming(call, me, peer)) {
      account.expects.push_back({peer, signature_of(*block), describe(*block)});
    }
  }
  return account;
}

Failure explain_mismatch(const std::string& group, std::uint64_t call, const Accounts& accounts,
                         const std::vector<int>& job_ranks) {
  const std::vector<Camp> camps = camps_of(accounts);
  const auto names_of = [&](const std::vector<int>& ranks) {
    std::vector<std::string> names;
    names.reserve(ranks.size());
    for (const int rank : ranks) {
      names.push_back(rank_name(rank, job_ranks.at(static_cast<std::size_t>(rank))));
    }
    return list_of(names);
  };
  const bool one_label = std::ranges::all_of(
      camps, [&](const Camp& camp) { return camp.account->label == camps[0].account->label; });

  std::vector<std::vector<std::string>> rows;
  for (const auto& [account, ranks] : camps) {
    std::string called = account->label.empty() ? account->details : account->label;
    if (one_label && !account->label.empty()) called += ": " + account->details;
    rows.push_back({names_of(ranks), called, account->site.text});
  }
  std::vector<int> absent;
  for (std::size_t rank = 0; rank < accounts.size(); ++rank) {
    if (!accounts[rank]) absent.push_back(static_cast<int>(rank));
  }
  if (!absent.empty()) rows.push_back({names_of(absent), "has not arrived"});

  Failure failure{.kind = Failure::Kind::mismatch,
                  .message = "ranks disagree at call " + std::to_string(call) + " of " +
                             quoted_group(group) + table(rows) + hint_for(camps),
                  .ranks = odd_ones_out(camps),
                  .call = call};
  if (failure.ranks.empty() && !camps.empty()) {
    failure.ranks = explain_blocks(accounts, failure.message);
    if (std::ranges::all_of(camps, has_equal_blocks)) failure.ranks = with_rarer_details(camps);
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
