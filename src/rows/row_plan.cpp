#include "rows/row_plan.hpp"

#include <algorithm>
#include <cstring>

#include "coordination/values.hpp"
#include "diagnosis/words.hpp"
#include "group/core.hpp"
#include "rows/id_order.hpp"

namespace instep::detail {
namespace {

/// What all ranks together move in a chunk. It stays in the cache on one host, while between hosts
/// a chunk's latency matters more.
constexpr std::size_t chunk_bytes_on_host = std::size_t{512} << 10U;
constexpr std::size_t chunk_bytes_across_hosts = std::size_t{8} << 20U;
constexpr std::size_t least_chunk_bytes_per_rank = std::size_t{32} << 10U;
constexpr std::size_t prefetch_distance = 48;

/// Calls `copy(offset in the block, offset in the whole, bytes)` for each row that has a place.
template <class Bytes, class Copy>
void copy_each(std::span<const std::int64_t> places, const std::byte* whole, Bytes bytes,
               Copy copy) {
  for (std::size_t row = 0; row < places.size(); ++row) {
    const std::int64_t later = places[std::min(row + prefetch_distance, places.size() - 1)];
    if (later != dropped) __builtin_prefetch(whole + (static_cast<std::size_t>(later) * bytes));
    if (places[row] == dropped) continue;
    copy(row * bytes, static_cast<std::size_t>(places[row]) * bytes, bytes);
  }
}

/// For a single number, a size that the compiler knows saves a call of memcpy on each row.
template <class Copy>
void copy_rows(std::span<const std::int64_t> places, const std::byte* whole, std::size_t bytes,
               Copy copy) {
  if (bytes == 4) return copy_each(places, whole, std::integral_constant<std::size_t, 4>(), copy);
  if (bytes == 8) return copy_each(places, whole, std::integral_constant<std::size_t, 8>(), copy);
  copy_each(places, whole, bytes, copy);
}

}  // namespace

struct RowPlan::Chunk {
  Slice own;  ///< In elements of this rank's rows.
  /// On a receiver, room for each rank's rows of this chunk, and their places.
  std::vector<Buffer> blocks;
  std::vector<std::span<const std::int64_t>> places;
};

RowPlan::RowPlan(Group group, const Request& request, CallOptions options, const Outcome& checks,
                 std::string_view terms)
    : group_(std::move(group)), root_(request.root), options_(std::move(options)) {
  learn_shares(agree(group_, checks, terms, {request.rows, request.ids ? 1U : 0U}, options_));
  count_ = receives() ? total() : 0;
  std::string problem;
  if (by_id_) {
    problem = order_by(request.ids.value_or(std::span<const std::int64_t>()), request.expect);
  } else if (request.expect && total() != *request.expect) {
    problem = "expected " + std::to_string(*request.expect) + " rows, but the ranks have " +
              std::to_string(total());
  }
  if (!problem.empty()) throw std::invalid_argument(options_.label + " " + problem);
}

RowPlan::RowPlan(Group group, std::span<const std::int64_t> ids, std::span<const Runs> deal,
                 int root, std::optional<std::size_t> expect, CallOptions options)
    : group_(std::move(group)), root_(root), options_(std::move(options)), by_id_(true) {
  for (std::size_t end = 0; const Runs& runs : deal) {
    const std::size_t first = end;
    for (const auto& [from, to] : runs) end += to - from;
    shares_.push_back({first, end - first});
  }
  if (!receives() && !expect) return;
  if (ids.size() != total()) throw std::logic_error("the deal does not cover the batch");
  const os::Scratch<std::int64_t> in_batch(ids.size());
  const std::size_t distinct = place_ids(ids, in_batch.span());
  if (const auto problem = expect ? unexpected_ids(ids, distinct, *expect) : ""; !problem.empty()) {
    throw std::invalid_argument(options_.label + " " + problem);
  }
  if (!receives()) return;
  count_ = distinct;
  places_ = os::Scratch<std::int64_t>(total());
  for (auto next = places_.span().begin(); const Runs& runs : deal) {
    for (const auto& [from, to] : runs) {
      next = std::ranges::copy(in_batch.span().subspan(from, to - from), next).out;
    }
  }
}

const RowPlan::Slice& RowPlan::own_share() const {
  return shares_[static_cast<std::size_t>(group_.rank())];
}

void RowPlan::learn_shares(const std::vector<Sizes>& offers) {
  std::vector<int> with;
  std::vector<int> without;
  for (std::size_t first = 0; const auto& [rows, has_ids] : offers) {
    if (rows != 0) (has_ids != 0 ? with : without).push_back(static_cast<int>(shares_.size()));
    shares_.push_back({std::exchange(first, first + rows), rows});
  }
  by_id_ = !with.empty() || without.empty();
  if (with.empty() || without.empty()) return;
  Access::core(group_).fail({
      .kind = Failure::Kind::mismatch,
      .message = "ranks disagree in " + options_.label +
                 table({{rank_list(with), "rows with ids"}, {rank_list(without), "rows without"}}),
      .ranks = with.size() < without.size() ? with : without,
  });
}

std::string RowPlan::order_by(std::span<const std::int64_t> ids,
                              std::optional<std::size_t> expect) {
  os::Scratch<std::int64_t> kept;  // The places overwrite the ids, unless those may be named.
  const auto allocate = [&] {
    places_ = os::Scratch<std::int64_t>(count_);
    if (expect) kept = os::Scratch<std::int64_t>(count_);
  };
  allocate_together(group_, total() * sizeof(std::int64_t), allocate, options_);
  const std::span<std::int64_t> all = expect ? kept.span() : places_.span();
  join(ids, by_rank(Buffer(all), 1));

  std::string problem;
  const Outcome placed = attempt([&] {
    count_ = place_ids(all, places_.span());
    if (expect && receives()) problem = unexpected_ids(all, count_, *expect);
  });
  const auto lengths = agree(group_, placed, {}, {problem.size()}, options_);
  if (!root_ || lengths[static_cast<std::size_t>(*root_)][0] == 0) return problem;
  const auto told = move_text(group_, Operation::broadcast, *root_, problem, options_);
  return receives() ? problem : told.at(0);
}

std::vector<std::size_t> RowPlan::counts() const {
  std::vector<std::size_t> counts(shares_.size());
  std::ranges::transform(shares_, counts.begin(), &Slice::count);
  return counts;
}

void RowPlan::sources(std::span<std::int64_t> numbers) const {
  if (!by_id_ || numbers.size() != count_) throw std::logic_error("these sources are not known");
  for (std::int64_t number = 0; const std::int64_t place : places_.span()) {
    if (place != dropped) numbers[static_cast<std::size_t>(place)] = number;
    ++number;
  }
}

void RowPlan::check_sizes(ConstBuffer own, ConstBuffer whole, std::size_t width) const {
  if (own.dtype != whole.dtype || own.count != own_share().count * width ||
      whole.count != count_ * width) {
    throw std::logic_error("these are not the rows that were planned");
  }
}

template <class Byte>
std::vector<BasicBuffer<Byte>> RowPlan::by_rank(BasicBuffer<Byte> all, std::size_t width) const {
  std::vector<BasicBuffer<Byte>> blocks;
  if (!receives()) return blocks;
  blocks.reserve(shares_.size());
  for (const auto [first, count] : shares_) {
    blocks.push_back(all.slice(first * width, count * width));
  }
  return blocks;
}

void RowPlan::join(ConstBuffer own, const std::vector<Buffer>& blocks) {
  if (root_) {
    group_.gather(own, blocks, *root_, options_);
  } else {
    group_.all_gather(own, blocks, options_);
  }
}

void RowPlan::split(const std::vector<ConstBuffer>& blocks, Buffer own) {
  if (root_) {
    group_.scatter(blocks, own, *root_, options_);
  } else {
    group_.reduce_scatter(blocks, own, Op::sum, options_);
  }
}

template <class Step>
void RowPlan::in_chunks(DType dtype, std::size_t width, Step step) {
  if (width == 0) return;
  const bool one_host = Access::core(group_).parts().hosts.size() == 1;
  const std::size_t bytes_per_rank =
      std::max((one_host ? chunk_bytes_on_host : chunk_bytes_across_hosts) / shares_.size(),
               least_chunk_bytes_per_rank);
  const std::size_t row_bytes = width * size_of(dtype);
  const std::size_t stride = std::max<std::size_t>(bytes_per_rank / row_bytes, 1);
  std::size_t longest = 0;
  std::size_t staged = 0;
  for (const Slice& share : shares_) {
    longest = std::max(longest, share.count);
    staged += std::min(share.count, stride);
  }
  os::Scratch<std::byte> memory;
  const auto allocate = [&] {
    if (receives()) memory = os::Scratch<std::byte>(staged * row_bytes);
  };
  allocate_together(group_, staged * row_bytes, allocate, options_);
  const Buffer stage(memory.span().data(), staged * width, dtype);

  for (std::size_t done = 0; done < longest; done += stride) {
    const auto part_of = [&](const Slice& share) {
      const std::size_t first = std::min(done, share.count);
      return Slice{first, std::min(stride, share.count - first)};
    };
    const Slice own = part_of(own_share());
    Chunk chunk{.own = {own.first * width, own.count * width}, .blocks = {}, .places = {}};
    for (std::size_t rank = 0, used = 0; receives() && rank < shares_.size(); ++rank) {
      const auto [first, count] = part_of(shares_[rank]);
      chunk.blocks.push_back(stage.slice(std::exchange(used, used + count) * width, count * width));
      chunk.places.emplace_back(places_.span().subspan(shares_[rank].first + first, count));
    }
    step(chunk, row_bytes);
  }
}

void RowPlan::gather(ConstBuffer own, Buffer whole, std::size_t width) {
  check_sizes(own, whole, width);
  os::prefer_huge_pages({whole.data, whole.bytes()});
  if (!by_id_) return join(own.slice(0, own.count), by_rank(whole, width));
  in_chunks(own.dtype, width, [&](const Chunk& chunk, std::size_t row_bytes) {
    join(own.slice(chunk.own.first, chunk.own.count), chunk.blocks);
    for (std::size_t rank = 0; rank < chunk.blocks.size(); ++rank) {
      copy_rows(
          chunk.places[rank], whole.data, row_bytes,
          [block = chunk.blocks[rank].data, all = whole.data](auto row, auto place, auto bytes) {
            std::memcpy(all + place, block + row, bytes);
          });
    }
  });
}

void RowPlan::pass_back(ConstBuffer whole, Buffer own, std::size_t width) {
  check_sizes(own, whole, width);
  if (!by_id_) return split(by_rank(whole, width), own.slice(0, own.count));
  in_chunks(own.dtype, width, [&](const Chunk& chunk, std::size_t row_bytes) {
    for (std::size_t rank = 0; rank < chunk.blocks.size(); ++rank) {
      std::fill_n(chunk.blocks[rank].data, chunk.blocks[rank].bytes(), std::byte{0});
      copy_rows(
          chunk.places[rank], whole.data, row_bytes,
          [block = chunk.blocks[rank].data, all = whole.data](auto row, auto place, auto bytes) {
            std::memcpy(block + row, all + place, bytes);
          });
    }
    split({chunk.blocks.begin(), chunk.blocks.end()}, own.slice(chunk.own.first, chunk.own.count));
  });
}

}  // namespace instep::detail
