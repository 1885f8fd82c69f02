#include "training/pairwise_sum.hpp"

#include <algorithm>
#include <array>
#include <numeric>
#include <optional>
#include <stdexcept>

#include "kernels/copy.hpp"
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

/// With minus zero, which leaves every number as it is. Plus zero would change minus zero.
void fill_with_nothing(const Buffer& buffer) {
  if (buffer.dtype == DType::float32 || buffer.dtype == DType::complex64) {
    std::fill_n(reinterpret_cast<float*>(buffer.data), buffer.bytes() / sizeof(float), -0.0F);
  } else {
    std::fill_n(reinterpret_cast<double*>(buffer.data), buffer.bytes() / sizeof(double), -0.0);
  }
}

struct Part {
  int rank;
  std::size_t index;                // Among its rank's.
  std::optional<std::size_t> host;  // While all its terms are of one host among several.
  bool is_kept = true;
  std::size_t number = 0;  // Among those that are kept.
};

std::optional<std::size_t> host_of(int rank, std::span<const std::vector<int>> hosts) {
  for (std::size_t host = 0; hosts.size() > 1 && host < hosts.size(); ++host) {
    if (std::ranges::count(hosts[host], rank) != 0) return host;
  }
  return std::nullopt;
}

}  // namespace

PairwiseSum::PairwiseSum(std::span<const std::size_t> counts,
                         std::span<const std::vector<int>> hosts)
    : local_(std::reduce(counts.begin(), counts.end())), kept_(counts.size()) {
  const std::size_t terms = local_.size();
  if (terms == 0) throw std::invalid_argument("a sum needs at least one term");
  std::vector<Part> parts;
  const auto join = [&](std::size_t into, std::size_t from) {
    Part& left = parts[into];
    Part& right = parts[from];
    if (left.host && left.host == right.host) {
      handovers_.push_back({right.rank, right.index, left.rank, left.index});
      right.is_kept = false;
    } else {
      last_.emplace_back(into, from);
      left.host.reset();
    }
  };
  std::vector<Subtree> whole;
  std::size_t term = 0;
  for (int rank = 0; const std::size_t count : counts) {
    std::vector<Subtree> own;
    for (const std::size_t end = term + count; term < end; ++term) {
      push(own, {term, term + 1}, terms, [&](std::size_t, std::size_t) { ++local_[term]; });
    }
    part_counts_.push_back(own.size());
    for (std::size_t index = 0; index < own.size(); ++index) {
      parts.push_back({rank, index, host_of(rank, hosts)});
      push(whole, {own[index].first, own[index].end, parts.size() - 1}, terms, join);
    }
    ++rank;
  }
  for (std::size_t number = 0; Part& part : parts) {
    if (!part.is_kept) continue;
    part.number = number++;
    kept_[static_cast<std::size_t>(part.rank)].push_back(part.index);
  }
  for (Addition& each : last_) each = {parts[each.first].number, parts[each.second].number};
}

std::size_t PairwiseSum::scratch_slices() const {
  return std::max(last_.size() + 1, handovers_.empty() ? 0 : kept_.size());
}

void PairwiseSum::finish(Group& group, std::span<const Buffer> own, Buffer scratch, Buffer output,
                         std::int64_t tag, const CallOptions& options) const {
  const auto me = static_cast<std::size_t>(group.rank());
  const auto ranks = static_cast<std::size_t>(group.size());
  const auto fits = [&](const Buffer& buffer, std::size_t slices) {
    return buffer.dtype == output.dtype && buffer.count == slices * (output.count / ranks);
  };
  constexpr std::array floats{DType::float32, DType::float64, DType::complex64, DType::complex128};
  if (ranks != part_counts_.size() || own.size() != part_counts_[me] || !fits(output, ranks) ||
      !fits(scratch, scratch_slices()) || std::ranges::count(floats, output.dtype) == 0 ||
      !std::ranges::all_of(own, [&](const Buffer& part) { return fits(part, ranks); })) {
    throw std::invalid_argument("the buffers do not fit the pairwise sum");
  }
  output = output.slice(0, output.count);  // Without its shape.
  for (const auto& [from, from_part, to, to_part] : handovers_) {
    if (to == group.rank()) {
      if (from != to) group.receive(scratch.slice(0, output.count), from, tag, options);
      add_to(own[to_part], from == to ? own[from_part] : scratch);
    } else if (from == group.rank()) {
      group.send(own[from_part], to, tag, options);
    }
  }
  std::vector<Buffer> left;
  for (const std::size_t index : kept_[me]) left.push_back(own[index]);
  if (last_.size() > 1) return finish_by_slices(group, left, scratch, output, options);

  // Two numbers have one sum in any order, so the plain collectives will do.
  if (!left.empty()) kernels::copy_bytes({left[0].data, output.bytes()}, output.data);
  if (last_.empty()) {
    const auto holder = std::ranges::find(kept_, 1U, &std::vector<std::size_t>::size);
    return group.broadcast(output, static_cast<int>(holder - kept_.begin()), options);
  }
  if (left.empty()) fill_with_nothing(output);
  group.all_reduce(output, Op::sum, options);
}

/// Each rank finishes one slice of the sum.
void PairwiseSum::finish_by_slices(Group& group, std::span<const Buffer> own, Buffer scratch,
                                   Buffer output, const CallOptions& options) const {
  const auto me = static_cast<std::size_t>(group.rank());
  const std::size_t ranks = kept_.size();
  const std::size_t length = output.count / ranks;
  std::vector<Buffer> slices;  // This rank's slice of each part. Its own stay where they are.
  std::size_t most = 0;
  for (std::size_t rank = 0; rank < ranks; ++rank) {
    most = std::max(most, kept_[rank].size());
    for (std::size_t part = 0; part < kept_[rank].size(); ++part) {
      slices.push_back(rank == me ? own[part].slice(me * length, length)
                                  : scratch.slice(slices.size() * length, length));
    }
  }
  for (std::size_t nth = 0; nth < most; ++nth) {
    std::vector<ConstBuffer> sent(ranks, output.slice(0, 0));
    std::vector<Buffer> received(ranks, output.slice(0, 0));
    for (std::size_t rank = 0, first = 0; rank < ranks; first += kept_[rank++].size()) {
      if (rank == me) continue;
      if (nth < own.size()) sent[rank] = own[nth].slice(rank * length, length);
      if (nth < kept_[rank].size()) received[rank] = slices[first + nth];
    }
    group.all_to_all(std::move(sent), std::move(received), options);
  }
  for (const auto& [into, from] : last_) add_to(slices[into], slices[from]);
  group.all_gather(slices[0], output, options);
}

}  // namespace instep::detail
