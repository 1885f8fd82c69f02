#include "coordination/counter.hpp"

#include <bit>
#include <limits>

#include "group/core.hpp"

namespace instep::detail {
namespace {

/// A rank's last slot has a bit for each other slot, which is set while it holds that counter.
constexpr int slots_held = counters_per_rank - 1;
static_assert(slots_held <= std::numeric_limits<std::int64_t>::digits);

constexpr std::chrono::milliseconds time_between_looks{100};

}  // namespace

Counter::Counter(Group group, int owner, CallOptions options)
    : group_(std::move(group)), options_(std::move(options)), owner_(owner) {
  auto held = static_cast<std::uint64_t>(add_here(slots_held, 0));
  group_.all_reduce(std::span(&held, 1), Op::bit_or, options_);
  slot_ = std::countr_one(held);
  if (slot_ >= slots_held) {
    throw std::length_error(options_.label + " needs a counter, but unfinished calls hold all " +
                            std::to_string(slots_held) + " of this group");
  }
  // Nobody adds to the slot now. It is never reset, so its owner says where zero lies.
  const std::int64_t own = add_here(slot_, 0);
  std::vector<std::int64_t> zeros(static_cast<std::size_t>(group_.size()));
  group_.all_gather(std::span(&own, 1), std::span(zeros), options_);
  zero_ = zeros.at(static_cast<std::size_t>(owner));
  add_here(slots_held, std::int64_t{1} << slot_);
}

Counter::~Counter() {
  try {
    add_here(slots_held, -(std::int64_t{1} << slot_));
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a forked child holds no slot.
  }
}

std::int64_t Counter::add_here(int slot, std::int64_t amount) {
  return Access::core(group_).add(group_.rank(), slot, amount, options_);
}

std::int64_t Counter::add(std::int64_t amount) {
  return Access::core(group_).add(owner_, slot_, amount, options_) - zero_;
}

std::optional<std::int64_t> WorkQueue::next() {
  if (const std::int64_t item = taken_ ? taken_->add(1) : count_; item < count_) return item;
  taken_.reset();
  return std::nullopt;
}

void WorkQueue::cancel() {
  if (taken_) taken_->add(count_);
  taken_.reset();
}

FailureWatch::FailureWatch(const Group& group, CallOptions options)
    : group_(group),
      failures_(group, 0, std::move(options)),
      next_look_(std::chrono::steady_clock::now() + time_between_looks) {}

void FailureWatch::report() {
  try {
    failures_.add(1);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the others see that the group ended.
  }
}

bool FailureWatch::another_failed() {
  const auto now = std::chrono::steady_clock::now();
  if (failed_ || now < next_look_) return failed_;
  next_look_ = now + time_between_looks;
  const GroupState& state = Access::core(group_).group_state();
  try {
    failed_ = state.messages_have_failed() || !state.departures(state.everyone()).empty() ||
              failures_.add(0) > 0;
  } catch (const PeerLostError&) {
    failed_ = true;
  }
  return failed_;
}

}  // namespace instep::detail
