#include "guard/notice.hpp"

#include <algorithm>

#include "call/summary.hpp"

namespace instep::detail {
namespace {

std::uint64_t about(const GuardedCall& call, std::uint64_t hash) {
  return call.subject.empty() ? hash : hash_with(hash, call.subject);
}

std::uint64_t fingerprint_of(const GuardedCall& call) {
  const Summary& summary = call.summary;
  const bool has_blocks = sends_blocks(summary.operation) || receives_blocks(summary.operation);
  const DType dtype = has_blocks || call.count > 0 ? summary.dtype : DType::bytes;
  if (is_message(summary.operation)) return about(call, static_cast<std::uint64_t>(dtype));
  std::uint64_t hash = hash_with(kind_of(summary.operation, dtype, summary.reduction, summary.root),
                                 has_blocks ? 0 : call.count);
  for (const auto& [type, count] : call.coalesced) {
    hash = hash_with(hash_with(hash, static_cast<std::uint64_t>(type)), count);
  }
  return about(call, summary.label.front() == '\0' ? hash : hash_with(hash, summary.text()));
}

bool has_route(const Summary& call, int from, int to) {
  return (!only_root_sends(call.operation) || from == call.root) &&
         (!only_root_receives(call.operation) || to == call.root);
}

CallDescription::Block block_with(int peer, DType dtype, std::uint64_t count) {
  return {peer, count, describe(ConstBuffer(nullptr, count, dtype))};
}

CallDescription description_in(const Notice& notice) {
  return {.fingerprint = notice.fingerprint,
          .operation = notice.summary.operation,
          .label = {},
          .details = notice.text(),
          .site = notice.where(),
          .sends = {},
          .expects = {}};
}

}  // namespace

std::size_t Notice::bytes() const {
  const bool is_described = kind == Kind::call || kind == Kind::presence;
  return is_described ? offsetof(Notice, site) + site_bytes : offsetof(Notice, sends);
}

std::string Notice::text() const {
  if (parts == 1) return summary.text();
  return summary.text() + " and " + std::to_string(parts - 1) + " more, of " +
         std::to_string(total) + " elements in all";
}

std::uint64_t series_of(const GuardedGroup& group, const GuardedCall& call, int from, int to) {
  const std::uint64_t backend = hash_with(group.key(), call.on_host ? 1 : 0);
  if (!is_message(call.summary.operation)) return backend;
  const auto pair = static_cast<std::uint64_t>(from) << 32U | static_cast<std::uint32_t>(to);
  // NCCL ignores tags.
  return hash_with(hash_with(backend, pair),
                   call.on_host ? static_cast<std::uint64_t>(call.summary.tag) : 0);
}

PendingCall::PendingCall(std::shared_ptr<GuardedGroup> its_group, GuardedCall&& made)
    : group(std::move(its_group)), call(std::move(made)) {
  const int me = group->me().rank;
  const int other = call.summary.root;
  notice.rank = me;
  notice.series = call.summary.operation == Operation::send ? series_of(*group, call, me, other)
                                                            : series_of(*group, call, other, me);
  notice.fingerprint = fingerprint_of(call);
  notice.parts += static_cast<std::uint32_t>(call.coalesced.size());
  notice.total = call.count;
  for (const auto& part : call.coalesced) notice.total += part.count;
  notice.stream = call.stream;
  notice.made = Instant::clock::now();
  notice.summary = call.summary;
  notice.in_backward = call.site.in_backward;
  const auto write = [&](std::string_view text) {
    notice.site_bytes += static_cast<std::uint8_t>(
        text.copy(notice.site.data() + notice.site_bytes, notice.site.size() - notice.site_bytes));
  };
  if (!call.subject.empty()) write("for " + call.subject + ", ");
  write(call.site.text);
}

std::span<const int> PendingCall::peers() const {
  if (!is_message() || is_from_any()) return group->others();
  return {&call.summary.root, call.summary.root == group->me().rank ? 0U : 1U};
}

std::uint64_t PendingCall::sends(int to) const {
  if (call.summary.operation == Operation::receive || !has_route(call.summary, notice.rank, to)) {
    return 0;
  }
  return call.sends.empty() ? call.count : call.sends[static_cast<std::size_t>(to)];
}

std::uint64_t PendingCall::expects(int from) const {
  if (call.summary.operation == Operation::send || !has_route(call.summary, from, notice.rank)) {
    return 0;
  }
  return call.expects.empty() ? call.count : call.expects[static_cast<std::size_t>(from)];
}

bool PendingCall::receives() const {
  return call.summary.operation == Operation::barrier ||
         std::ranges::any_of(peers(), [&](int peer) { return expects(peer) > 0; });
}

std::uint64_t PendingCall::balance() const {
  const auto term = [&](int from, int to, std::uint64_t count) {
    const auto pair = static_cast<std::uint64_t>(from) << 32U | static_cast<std::uint32_t>(to);
    return hash_with(hash_with(notice.fingerprint, pair), count);
  };
  std::uint64_t sum = 0;
  for (const int peer : peers()) {
    sum += term(notice.rank, peer, sends(peer)) - term(peer, notice.rank, expects(peer));
  }
  return sum;
}

bool PendingCall::fits(const Notice& theirs) const {
  const std::uint64_t out = sends(theirs.rank);
  const std::uint64_t in = expects(theirs.rank);
  if (is_message() && call.on_host) {  // Gloo and MPI take a buffer with room to spare.
    return out <= theirs.expects && theirs.sends <= in &&
           (notice.fingerprint == theirs.fingerprint || out + theirs.sends == 0);
  }
  return notice.fingerprint == theirs.fingerprint && out == theirs.expects && in == theirs.sends;
}

bool PendingCall::repeats(const PendingCall& earlier) const {
  return notice.fingerprint == earlier.notice.fingerprint && call.count == earlier.call.count &&
         call.sends == earlier.call.sends && call.expects == earlier.call.expects;
}

Failure PendingCall::explain_mismatch(std::uint64_t number) const {
  if (is_message()) {
    const auto end = [&](const Notice& each) {
      return MessageEnd{each.rank, group->job_rank(each.rank), each.text(), each.where().text};
    };
    const bool is_sender = call.summary.operation == Operation::send;
    return explain_message_mismatch(group->name(), end(is_sender ? notice : heard.front()),
                                    end(is_sender ? heard.front() : notice));
  }
  std::vector<std::optional<CallDescription>> descriptions(group->job_ranks().size());
  CallDescription own = description_in(notice);
  for (const Notice& theirs : heard) {
    CallDescription& description =
        descriptions.at(static_cast<std::size_t>(theirs.rank)).emplace(description_in(theirs));
    const DType dtype = call.summary.dtype;
    if (has_route(call.summary, notice.rank, theirs.rank)) {
      own.sends.push_back(block_with(theirs.rank, dtype, sends(theirs.rank)));
      description.expects.push_back(block_with(notice.rank, dtype, theirs.expects));
    }
    if (has_route(call.summary, theirs.rank, notice.rank)) {
      own.expects.push_back(block_with(theirs.rank, dtype, expects(theirs.rank)));
      description.sends.push_back(block_with(notice.rank, dtype, theirs.sends));
    }
  }
  descriptions[static_cast<std::size_t>(notice.rank)] = std::move(own);
  return detail::explain_mismatch(group->name(), number, descriptions, group->job_ranks());
}

}  // namespace instep::detail
