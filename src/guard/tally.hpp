// Sums a number from each of n ranks on all of them, in log2(n) steps of one packet each.
#pragma once

#include <bit>
#include <cstdint>
#include <map>

#include "call/engine.hpp"
#include "instep/detail/function_ref.hpp"

namespace instep::detail {

/// A rank holds the sum of a window of ranks that ends with itself, and each step doubles it. To
/// land on exactly n, a step may overlap two windows by one rank, whose own number then stays out.
class Tally {
 public:
  using Send = FunctionRef<void(int to, int step, std::uint64_t sum)>;

  /// Steps may come in any order, and before this rank has its own number.
  void take(int step, std::uint64_t sum) { arrived_[step] = sum; }

  /// Sends what has become due. Returns whether sum() is whole.
  bool advance(Position me, std::uint64_t own, Send send) {
    const int steps = 32 - std::countl_zero(static_cast<std::uint32_t>(me.size - 1));
    const auto window = [&](int step) { return ((me.size - 1) >> (steps - step)) + 1; };
    for (; step_ < steps; ++step_) {
      if (sent_ == step_) {
        const int distance = window(step_ + 1) - window(step_);
        send((me.rank + distance) % me.size, sent_++,
             distance == window(step_) ? before_ + own : before_);
      }
      const auto theirs = arrived_.extract(step_);
      if (theirs.empty()) return false;
      before_ += theirs.mapped();
    }
    return true;
  }

  [[nodiscard]] std::uint64_t sum(std::uint64_t own) const { return before_ + own; }

 private:
  std::map<int, std::uint64_t> arrived_;
  std::uint64_t before_ = 0;  // Of the window without this rank.
  int step_ = 0;
  int sent_ = 0;
};

}  // namespace instep::detail
