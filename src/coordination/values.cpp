#include "coordination/values.hpp"

#include <algorithm>
#include <limits>

#include "call/routes.hpp"
#include "call/tuning.hpp"
#include "coordination/agree.hpp"
#include "instep/detail/access.hpp"
#include "kernels/copy.hpp"
#include "os/huge_pages.hpp"

namespace instep::detail {
namespace {

constexpr std::size_t large_segment = 32 * tuning::KiB;
constexpr std::size_t batch_bytes = 256 * tuning::KiB;

/// Cuts segments into batches: a large one alone, or a run of small ones that are copied together.
/// All memory is taken by the constructor.
template <class Byte>
class Batches {
 public:
  using Segment = std::span<Byte>;

  Batches(const std::vector<Segment>& segments, std::size_t longest) {
    std::size_t filled = batch_bytes;
    std::size_t most_copied = 0;
    for (Segment rest : segments) {
      do {
        const Segment part = rest.first(std::min(rest.size(), longest));
        rest = rest.subspan(part.size());
        const bool large = part.size() >= large_segment;
        if (large || filled >= batch_bytes) {
          batches_.emplace_back();
          filled = 0;
        }
        batches_.back().push_back(part);
        filled += large ? batch_bytes : part.size();
        if (batches_.back().size() > 1) most_copied = std::max(most_copied, filled);
      } while (!rest.empty());
    }
    scratch_.resize(most_copied);
  }

  [[nodiscard]] std::size_t count() const { return batches_.size(); }

  /// Contiguous memory of the batch's size.
  Segment room(std::size_t batch) {
    if (batch >= count()) return {};
    if (batches_[batch].size() == 1) return batches_[batch].front();
    std::size_t bytes = 0;
    for (const Segment& segment : batches_[batch]) bytes += segment.size();
    return std::span(scratch_).first(bytes);
  }

  Segment packed(std::size_t batch) {
    for (std::byte* to = scratch_.data(); const Segment& segment : copied(batch)) {
      to = kernels::copy_bytes(segment, to);
    }
    return room(batch);
  }

  void unpack(std::size_t batch) {
    for (const std::byte* from = scratch_.data(); const Segment& segment : copied(batch)) {
      std::copy_n(std::exchange(from, from + segment.size()), segment.size(), segment.data());
    }
  }

 private:
  [[nodiscard]] std::span<const Segment> copied(std::size_t batch) const {
    if (batch >= count() || batches_[batch].size() == 1) return {};
    return batches_[batch];
  }

  std::vector<std::vector<Segment>> batches_;
  std::vector<std::byte> scratch_;
};

template <class Block, class Items, class View>
std::vector<Block> blocks_of(Items& items, View view) {
  std::vector<Block> blocks;
  blocks.reserve(items.size());
  for (auto&& item : items) blocks.emplace_back(view(item));
  return blocks;
}

/// One call of move_values.
///
/// A broadcast has an output on its root too. Since a value may be read-only, the root receives
/// like the other ranks, into memory of its own; cutting the segments keeps that small.
class Move {
 public:
  Move(Group& group, Operation operation, const CallOptions& options)
      : group_(group), operation_(operation), options_(options) {}

  /// Returns the bytes of all ranks' headers.
  std::size_t announce(FunctionRef<Outgoing()> pack) {
    Sizes own{};
    const Outcome outcome = attempt([&] {
      outgoing_ = pack();
      for (const Packed& value : outgoing_.values) {
        own[0] += value.header.size();
        own[1] = std::max(own[1], outbound_.emplace_back(value.segments, longest()).count());
      }
    });
    std::size_t total = 0;
    for (const auto [bytes, batch_count] : agree(group_, outcome, outgoing_.terms, own, options_)) {
      lengths_.push_back(bytes);
      total += bytes;
      most_batches_ = std::max(most_batches_, batch_count);
    }
    if (only_root_sends(operation_)) lengths_ = {total};
    if (only_root_receives(operation_) && !is_root()) lengths_.clear();
    if (sends_blocks(operation_)) exchange_lengths();
    return total;
  }

  Headers move_headers(std::size_t total) {
    std::size_t bytes = 0;
    for (const std::size_t length : lengths_) bytes += length;
    allocate_together(group_, total, [&] { text_ = os::Scratch<char>(bytes); }, options_);
    std::span<char> rest = text_.span();
    const auto room_for = [&](std::size_t length) {
      const auto room = std::exchange(rest, rest.subspan(length)).first(length);
      if (!is_broadcasting()) headers_.emplace_back(room.data(), length);
      return std::as_writable_bytes(room);
    };
    const auto header_of = [](const Packed& each) { return std::as_bytes(std::span(each.header)); };
    run(blocks_of<ConstBuffer>(outgoing_.values, header_of), blocks_of<Buffer>(lengths_, room_for));
    return headers_;
  }

  void move_segments(const Unpacker& unpacker) {
    if (most_batches_ == 0) return;
    std::vector<Batches<std::byte>> inbound;
    os::Scratch<std::byte> echo;
    const auto allocate = [&] {
      for (const Segments& room : unpacker.allocate(headers_))
        inbound.emplace_back(room, longest());
      if (!is_broadcasting()) return;
      std::size_t bytes = 0;
      for (std::size_t batch = 0; batch < most_batches_; ++batch) {
        bytes = std::max(bytes, outbound_.front().room(batch).size());
      }
      echo = os::Scratch<std::byte>(bytes);
    };
    agree_on(group_, allocate, options_);
    for (std::size_t batch = 0; batch < most_batches_; ++batch) {
      const auto sends =
          blocks_of<ConstBuffer>(outbound_, [&](auto& each) { return each.packed(batch); });
      auto receives = blocks_of<Buffer>(inbound, [&](auto& each) { return each.room(batch); });
      if (is_broadcasting()) receives.emplace_back(echo.span().first(sends.front().count));
      run(sends, receives);
      for (auto& batches : inbound) batches.unpack(batch);
    }
  }

 private:
  [[nodiscard]] bool is_root() const { return group_.rank() == outgoing_.root; }
  [[nodiscard]] bool is_broadcasting() const {
    return operation_ == Operation::broadcast && is_root();
  }
  [[nodiscard]] std::size_t longest() const {
    return operation_ == Operation::broadcast ? tuning::network_chunk
                                              : std::numeric_limits<std::size_t>::max();
  }

  void exchange_lengths() {
    const auto sent = blocks_of<std::size_t>(outgoing_.values,
                                             [](const Packed& each) { return each.header.size(); });
    run(blocks_of<ConstBuffer>(sent, [](auto& one) { return std::as_bytes(std::span(&one, 1)); }),
        blocks_of<Buffer>(lengths_,
                          [](auto& one) { return std::as_writable_bytes(std::span(&one, 1)); }));
  }

  void run(const std::vector<ConstBuffer>& sends, const std::vector<Buffer>& receives) const {
    Call call{.operation = operation_, .root = outgoing_.root, .options = options_};
    if (!receives.empty()) {
      call.output = receives_blocks(operation_) ? Blocks(receives) : receives.front();
    }
    if (!sends.empty()) {
      call.input = sends_blocks(operation_) ? ConstBlocks(sends) : sends.front();
    } else if (operation_ == Operation::broadcast) {
      call.input = receives.at(0);
    }
    Access::run(group_, call);
  }

  Group& group_;
  Operation operation_;
  const CallOptions& options_;
  Outgoing outgoing_;
  std::vector<Batches<const std::byte>> outbound_;
  std::vector<std::size_t> lengths_;  ///< Of the headers that come to this rank.
  std::size_t most_batches_ = 0;
  os::Scratch<char> text_;
  std::vector<std::string_view> headers_;
};

}  // namespace

void move_values(Group& group, Operation operation, FunctionRef<Outgoing()> pack,
                 const Unpacker& unpacker, const CallOptions& options) {
  Move move(group, operation, options);
  const Headers headers = move.move_headers(move.announce(pack));
  move.move_segments(unpacker);
  agree_on(group, [&] { unpacker.unpack(headers); }, options);
}

std::vector<std::string> move_text(Group& group, Operation operation, int root,
                                   std::string_view text, const CallOptions& options) {
  const bool sends = !only_root_sends(operation) || group.rank() == root;
  std::vector<std::string> received;
  move_values(
      group, operation, [&] { return Outgoing{std::vector(sends ? 1 : 0, Packed{text}), root}; },
      {[](Headers) { return std::vector<Segments>(); },
       [&](Headers headers) { received = {headers.begin(), headers.end()}; }},
      options);
  return received;
}

}  // namespace instep::detail
