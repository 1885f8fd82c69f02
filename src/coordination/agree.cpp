#include "coordination/agree.hpp"

#include <algorithm>

#include "call/digest.hpp"
#include "diagnosis/words.hpp"
#include "group/core.hpp"

namespace instep::detail {
namespace {

/// Up to here memory is taken without an agreement, like that for a call's own bookkeeping.
constexpr std::size_t small_bytes = std::size_t{64} << 10U;

struct Vote {
  std::uint64_t terms;
  std::uint32_t failed;
  std::uint32_t reason_bytes;
  Sizes sizes;
};

/// The other ranks' errors say "rank N" and then `how`.
void end_group(const Group& group, const std::string& how) {
  if (group.size() > 1) Access::core(group).abort(how);
}

std::vector<Sizes> raise_own(const Outcome& outcome) {
  if (outcome.error) std::rethrow_exception(outcome.error);
  return {};
}

std::string with_terms(std::string label, std::string_view terms) {
  if (label.ends_with("()")) label.resize(label.size() - 2);
  return label + "(" + std::string(terms) + ")";
}

}  // namespace

Outcome attempt(FunctionRef<void()> work) {
  using enum Outcome::Kind;
  try {
    work();
    return {};
  } catch (const CallbackError& error) {
    return error.outcome;
  } catch (const Interrupted&) {
    return {interrupted, "a signal", std::current_exception()};
  } catch (const std::exception& error) {
    return {failed, error.what(), std::current_exception()};
  } catch (...) {
    return {failed, "an exception that is no std::exception", std::current_exception()};
  }
}

std::vector<Sizes> agree(Group& group, const Outcome& outcome, std::string_view terms,
                         const Sizes& sizes, const CallOptions& options) {
  if (outcome.kind == Outcome::Kind::interrupted) {
    end_group(group, "was interrupted by " + outcome.reason + " in " + options.label);
    return raise_own(outcome);
  }
  const Vote mine{
      .terms = hash_with(0, terms),
      .failed = outcome.kind == Outcome::Kind::failed ? 1U : 0U,
      .reason_bytes = static_cast<std::uint32_t>(std::min(outcome.reason.size(), small_bytes)),
      .sizes = sizes};
  std::vector<Vote> votes(static_cast<std::size_t>(group.size()));
  group.all_gather(std::span(&mine, 1), std::span(votes), options);

  std::vector<Sizes> all;
  all.reserve(votes.size());
  std::vector<int> failed;
  for (const Vote& vote : votes) {
    if (vote.failed != 0) failed.push_back(static_cast<int>(all.size()));
    all.push_back(vote.sizes);
  }
  if (!failed.empty()) {
    std::string reason = outcome.reason.substr(0, small_bytes);
    reason.resize(votes[static_cast<std::size_t>(failed.front())].reason_bytes);
    group.broadcast(std::span(reason), failed.front(), options);
    if (mine.failed != 0) return raise_own(outcome);
    throw remote_error(options.label, failed, reason);
  }
  if (std::ranges::any_of(votes, [&](const Vote& vote) { return vote.terms != mine.terms; })) {
    // The labels differ, so this throws, and its message shows each rank's terms and line.
    group.barrier(options.with_label(with_terms(options.label, terms)));
  }
  return all;
}

void agree_on(Group& group, FunctionRef<void()> work, const CallOptions& options) {
  agree(group, attempt(work), {}, {}, options);
}

std::vector<int> differing(Group& group, const Outcome& outcome, std::string_view text,
                           const CallOptions& options) {
  const std::vector<Sizes> hashes = agree(group, outcome, {}, {hash_with(0, text)}, options);
  std::vector<int> odd;
  for (std::size_t rank = 0; rank < hashes.size(); ++rank) {
    if (hashes[rank] != hashes[0]) odd.push_back(static_cast<int>(rank));
  }
  return odd;
}

void allocate_together(Group& group, std::size_t bytes, FunctionRef<void()> allocate,
                       const CallOptions& options) {
  if (bytes > small_bytes) return agree_on(group, allocate, options);
  if (const Outcome outcome = attempt(allocate); outcome.error) {
    end_group(group, "failed in " + options.label + ": " + outcome.reason);
    raise_own(outcome);
  }
}

RemoteError remote_error(const std::string& label, const std::vector<int>& ranks,
                         const std::string& reason) {
  std::string message = rank_list({ranks.at(0)}) + " failed in " + label;
  if (ranks.size() > 1) {
    message += " (and so did " + rank_list({ranks.begin() + 1, ranks.end()}) + ")";
  }
  message += reason.find('\n') == std::string::npos ? ": " : ":\n";
  return RemoteError{message + reason, ranks};
}

CallOptions named(const CallOptions& options, const std::string& name) {
  return options.label.empty() ? options.with_label(name + "()") : options;
}

}  // namespace instep::detail
