#include "training/pairwise_sum.hpp"

#include <algorithm>
#include <array>
#include <numeric>
#include <stdexcept>

#include "kernels/kernels.hpp"

namespace instep::detail {
namespace {

/// The terms from `first` up to `end`.
struct Subtree {
  std::size_t first;
  std::size_t end;
  std::size_t part = 0;
};

/// Pushes `next`, and joins the top two for as long as they are siblings.
template <class OnJoin>
void push(std::vector<Subtree>& stack, Subtree next, std::size_t terms, OnJoin on_join) {
  while (!stack.empty()) {
    const Subtree left = stack.back();
    const std::size_t width = left.end - left.first;
    // Only the last subtree of a level may be narrower than its sibling.
    if (left.first % (2 * width) != 0 || next.end != std::min(left.end + width, terms)) break;
    on_join(left.part, next.part);
    next = {left.first, next.end, left.part};
    stack.pop_back();
  }
  stack.push_back(next);
}

void add_to(const Buffer& sum, const Buffer& term) {
  static const kernels::Kernels& fastest = kernels::select("");
  const std::array<const std::byte*, 2> inputs{sum.data, term.data};
  fastest.reduce({sum.data, inputs.data(), 2, sum.count, sum.dtype, Op::sum, 1});
}

}  // namespace

PairwiseSum::PairwiseSum(std::span<const std::size_t> counts)
    : local_(std::reduce(counts.begin(), counts.end())) {
  const std::size_t terms = local_.size();
  if (terms == 0) throw std::invalid_argument("a sum needs at least one term");
  std::vector<Subtree> whole;
  std::size_t term = 0;
  std::size_t parts = 0;
  for (const std::size_t count : counts) {
    std::vector<Subtree> own;
    for (const std::size_t end = term + count; term < end; ++term) {
      push(own, {term, term + 1}, terms, [&](std::size_t, std::size_t) { ++local_[term]; });
    }
    part_counts_.push_back(own.size());
    for (const Subtree& each : own) {
      push(whole, {each.first, each.end, parts++}, terms,
           [&](std::size_t into, std::size_t from) { last_.emplace_back(into, from); });
    }
  }
}

void PairwiseSum::finish(Group& group, std::span<const Buffer> own, Buffer scratch, Buffer output,
                         const CallOptions& options) const {
  const auto me = static_cast<std::size_t>(group.rank());
  const auto ranks = static_cast<std::size_t>(group.size());
  const std::size_t length = output.count / ranks;
  const auto fits = [&](const Buffer& buffer, std::size_t slices) {
    return buffer.dtype == output.dtype && buffer.count == slices * length;
  };
  if (ranks != part_counts_.size() || own.size() != part_counts_[me] || !fits(output, ranks) ||
      !fits(scratch, last_.size() + 1) || !kernels::is_defined(Op::sum, output.dtype) ||
      !std::ranges::all_of(own, [&](const Buffer& part) { return fits(part, ranks); })) {
    throw std::invalid_argument("the buffers do not fit the pairwise sum");
  }
  std::vector<Buffer> slices;  // This rank's slice of each part. Its own stay where they are.
  for (std::size_t rank = 0; rank < ranks; ++rank) {
    for (std::size_t part = 0; part < part_counts_[rank]; ++part) {
      slices.push_back(rank == me ? own[part].slice(me * length, length)
                                  : scratch.slice(slices.size() * length, length));
    }
  }
  for (std::size_t nth = 0; nth < std::ranges::max(part_counts_); ++nth) {
    std::vector<ConstBuffer> sent(ranks, output.slice(0, 0));
    std::vector<Buffer> received(ranks, output.slice(0, 0));
    for (std::size_t rank = 0, first = 0; rank < ranks; first += part_counts_[rank++]) {
      if (rank == me) continue;
      if (nth < own.size()) sent[rank] = own[nth].slice(rank * length, length);
      if (nth < part_counts_[rank]) received[rank] = slices[first + nth];
    }
    group.all_to_all(std::move(sent), std::move(received), options);
  }
  for (const auto& [into, from] : last_) add_to(slices[into], slices[from]);
  group.all_gather(slices[0], output.slice(0, output.count), options);
}

}  // namespace instep::detail
