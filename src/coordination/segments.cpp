#include "coordination/segments.hpp"

#include <algorithm>

#include "call/routes.hpp"
#include "instep/detail/access.hpp"
#include "kernels/copy.hpp"

namespace instep::detail {
namespace {

constexpr std::size_t large_segment = std::size_t{32} << 10U;
constexpr std::size_t batch_bytes = std::size_t{256} << 10U;

void run(const Group& group, const Route& route, const std::vector<ConstBuffer>& sends,
         const std::vector<Buffer>& receives, DType dtype) {
  const Buffer nothing(nullptr, 0, dtype);
  Call call{.operation = route.operation,
            .input = nothing,
            .output = nothing,
            .root = route.root,
            .options = route.options};
  if (!sends.empty())
    call.input = sends_blocks(route.operation) ? ConstBlocks(sends) : sends.front();
  if (!receives.empty()) {
    call.output = receives_blocks(route.operation) ? Blocks(receives) : receives.front();
  }
  if (route.operation == Operation::broadcast) {
    // The root keeps what it has, so its input stands in as the output, and is not written.
    const ConstBuffer data = sends.empty() ? ConstBuffer(receives.at(0)) : sends.front();
    call.input = data;
    call.output = Buffer(const_cast<std::byte*>(data.data), data.count, dtype);
  }
  Access::run(group, call);
}

/// Cuts segments into batches: a large one alone, or a run of small ones that are copied together.
class Batches {
 public:
  explicit Batches(const Segments& segments) {
    std::size_t filled = batch_bytes;
    for (const Buffer& segment : segments) {
      const bool large = segment.bytes() >= large_segment;
      if (large || filled >= batch_bytes) {
        batches_.emplace_back();
        filled = 0;
      }
      batches_.back().emplace_back(segment.data, segment.bytes());
      filled += large ? batch_bytes : segment.bytes();
    }
  }

  [[nodiscard]] std::uint64_t count() const { return batches_.size(); }

  /// Contiguous memory of the batch's size.
  Buffer room(std::size_t round) {
    if (round >= count()) return {};
    if (batches_[round].size() == 1) return batches_[round].front();
    std::size_t bytes = 0;
    for (const auto& segment : batches_[round]) bytes += segment.size();
    scratch_.resize(bytes);
    return std::span(scratch_);
  }

  Buffer packed(std::size_t round) {
    const Buffer buffer = room(round);
    for (std::byte* to = buffer.data; const auto& segment : copied(round)) {
      to = kernels::copy_bytes(segment, to);
    }
    return buffer;
  }

  void unpack(std::size_t round) {
    for (const std::byte* from = scratch_.data(); const auto& segment : copied(round)) {
      std::copy_n(std::exchange(from, from + segment.size()), segment.size(), segment.data());
    }
  }

 private:
  [[nodiscard]] std::span<const std::span<std::byte>> copied(std::size_t round) const {
    if (round >= count() || batches_[round].size() == 1) return {};
    return batches_[round];
  }

  std::vector<std::vector<std::span<std::byte>>> batches_;
  std::vector<std::byte> scratch_;
};

std::size_t items_received(const Group& group, const Route& route) {
  const bool is_root = group.rank() == route.root;
  if (only_root_receives(route.operation) && !is_root) return 0;
  if (route.operation == Operation::broadcast && is_root) return 0;
  return receives_blocks(route.operation) ? static_cast<std::size_t>(group.size()) : 1;
}

template <class Block, class Items, class View>
std::vector<Block> blocks_of(Items& items, View view) {
  std::vector<Block> blocks;
  blocks.reserve(items.size());
  for (auto& item : items) blocks.emplace_back(view(item));
  return blocks;
}

}  // namespace

std::vector<std::string> move_bytes(const Group& group, const Route& route,
                                    const std::vector<std::string_view>& sends) {
  std::vector<std::uint64_t> sent;
  sent.reserve(sends.size());
  for (const std::string_view bytes : sends) sent.push_back(bytes.size());
  std::vector<std::uint64_t> sizes(items_received(group, route));
  const auto alone = [](std::uint64_t& size) { return std::span(&size, 1); };
  run(group, route, blocks_of<ConstBuffer>(sent, alone), blocks_of<Buffer>(sizes, alone),
      DType::uint64);

  std::vector<std::string> received;
  received.reserve(sizes.size());
  for (const std::uint64_t size : sizes) received.emplace_back(size, '\0');
  run(group, route,
      blocks_of<ConstBuffer>(sends, [](auto bytes) { return std::as_bytes(std::span(bytes)); }),
      blocks_of<Buffer>(received,
                        [](auto& bytes) { return std::as_writable_bytes(std::span(bytes)); }),
      DType::bytes);
  return received;
}

void move_segments(Group& group, const Route& route, const std::vector<Segments>& sends,
                   const std::vector<Segments>& receives) {
  std::vector<Batches> outbound(sends.begin(), sends.end());
  std::vector<Batches> inbound(receives.begin(), receives.end());
  std::uint64_t rounds = 0;
  for (const Batches& batches : outbound) rounds = std::max(rounds, batches.count());
  group.all_reduce(std::span(&rounds, 1), Op::max, route.options);
  for (std::size_t round = 0; round < rounds; ++round) {
    run(group, route,
        blocks_of<ConstBuffer>(outbound, [&](Batches& each) { return each.packed(round); }),
        blocks_of<Buffer>(inbound, [&](Batches& each) { return each.room(round); }), DType::bytes);
    for (Batches& batches : inbound) batches.unpack(round);
  }
}

}  // namespace instep::detail
