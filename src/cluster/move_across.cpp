// Ranks pack addressed pieces; leaders collect them, pass each host its own, and hand them out.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "cluster/hierarchy.hpp"
#include "kernels/copy.hpp"

namespace instep::detail {
namespace {

constexpr int everybody = -1;

/// Precedes each piece in a bundle.
struct Label {
  int from;
  int to;
  std::uint64_t bytes;
};

using Bytes = std::span<std::byte>;
using Sizes = std::vector<std::size_t>;

std::size_t sum_of(std::span<const std::size_t> sizes) {
  return std::reduce(sizes.begin(), sizes.end());
}

template <class Use>
void for_each_piece(std::span<const std::byte> bundle, Use use) {
  while (!bundle.empty()) {
    Label label{};
    std::memcpy(&label, bundle.data(), sizeof label);
    use(label, bundle.first(sizeof label + label.bytes));
    bundle = bundle.subspan(sizeof label + label.bytes);
  }
}

class Mover {
 public:
  Mover(Hierarchy& levels, const Call& call, Waiter& waiter)
      : levels_(levels),
        leaders_(levels.leaders),
        call_(call),
        waiter_(waiter),
        to_all_(call.operation == Operation::broadcast || call.operation == Operation::all_gather) {
  }

  void run(std::size_t longest) {
    const auto blocks =
        static_cast<std::size_t>(call_.operation == Operation::broadcast ? 1 : levels_.me.size);
    const std::size_t senders = call_.operation == Operation::all_to_all ? blocks : 1;
    if (levels_.is_small((sizeof(Label) + longest) * blocks * senders, tuning::small_move)) {
      width_ = longest;
      return run_by_control_channel();
    }
    width_ = std::max(tuning::cache_line, levels_.bytes_per_chunk(longest * blocks) / blocks);
    levels_.run_chunks((longest + width_ - 1) / width_, std::bind_front(&Mover::start, this),
                       std::bind_front(&Mover::land, this), std::bind_front(&Mover::hand_out, this),
                       waiter_);
  }

 private:
  /// With its label; 0 if the block has nothing in this chunk.
  [[nodiscard]] std::size_t piece_bytes(const auto& block, std::size_t chunk) const {
    if (!block || block->bytes() <= chunk * width_) return 0;
    return sizeof(Label) + std::min(width_, block->bytes() - (chunk * width_));
  }

  void for_each_outgoing(std::size_t chunk, const auto& use) const {
    const int me = levels_.me.rank;
    for (int to = to_all_ ? me : 0; to < (to_all_ ? me + 1 : levels_.me.size); ++to) {
      const auto block = outgoing(call_, levels_.me, to);
      const std::size_t bytes = piece_bytes(block, chunk);
      if (bytes == 0) continue;
      use(Label{me, to_all_ ? everybody : to, bytes - sizeof(Label)},
          block.value().data + (chunk * width_));
    }
  }

  /// The whole host's bundle, on the leader, in the room that `room_for` gives there.
  Bytes collect(std::size_t chunk, FunctionRef<Bytes(std::size_t)> room_for) {
    std::size_t size = 0;
    for_each_outgoing(chunk, [&](const Label& label, auto) { size += sizeof label + label.bytes; });
    const bool is_alone = levels_.local_size() == 1;
    const Bytes mine = is_alone ? room_for(size) : room_in(levels_.scratch, size);
    std::byte* end = mine.data();
    for_each_outgoing(chunk, [&](const Label& label, const std::byte* data) {
      end = kernels::copy_bytes(std::as_bytes(std::span(&label, 1)), end);
      end = kernels::copy_bytes({data, label.bytes}, end);
    });
    if (is_alone) return mine;
    Sizes sizes(levels_.local_size());
    levels_.host.run(gather_call(std::span(&size, 1), std::span(sizes), 0, {}), waiter_);
    const Bytes all = leaders_.includes_me() ? room_for(sum_of(sizes)) : Bytes();
    levels_.host.run(gather_call(mine, Blocks(all, sizes), 0, {}), waiter_);
    return all;
  }

  /// On the leader, the bytes that come from each host. Receivers know them, so none need ask.
  Sizes expected(std::size_t chunk) {
    Sizes sizes(leaders_.hosts().size());
    for (int from = 0; from < levels_.me.size; ++from) {
      sizes[leaders_.host_of(from)] += piece_bytes(incoming(call_, levels_.me, from), chunk);
    }
    if (!to_all_ && levels_.local_size() > 1) {
      levels_.host.run(reduce_call(std::span(sizes), Op::sum, 0, {}), waiter_);
    }
    return sizes;
  }

  /// Every leader gets all pieces, which for so few costs less than sorting them.
  void run_by_control_channel() {
    std::string bundle;
    collect(0, [&](std::size_t bytes) {
      bundle.resize(bytes);
      return std::as_writable_bytes(std::span(bundle));
    });
    if (leaders_.includes_me()) {
      bundle = leaders_.combine(std::move(bundle), std::plus<>(), waiter_);
    }
    hand_out(0, std::as_writable_bytes(std::span(bundle)));
  }

  void start(std::size_t chunk) {
    const Sizes& sizes = sizes_[chunk % sizes_.size()] = expected(chunk);
    if (!leaders_.includes_me()) {
      collect(chunk, [](std::size_t) { return Bytes(); });
    } else if (!to_all_) {
      start_all_to_all(chunk, sizes);
    } else if (is_even(sizes)) {
      start_all_gather(chunk, sizes);
    } else {
      start_broadcasts(chunk, sizes);
    }
  }

  /// Whether padding all bundles to the longest at most doubles them.
  [[nodiscard]] bool is_even(const Sizes& sizes) const {
    return call_.operation == Operation::all_gather &&
           std::ranges::max(sizes) * sizes.size() < 2 * sum_of(sizes);
  }

  void start_all_gather(std::size_t chunk, const Sizes& sizes) {
    GlooGroup& gloo_group = leaders_.gloo_group(waiter_);
    const Bytes padded = room_in(gloo_group.buffers(chunk).outbound, std::ranges::max(sizes));
    collect(chunk, [&](std::size_t bytes) { return padded.first(bytes); });
    const Bytes all = room_in(gloo_group.buffers(chunk).inbound, padded.size() * sizes.size());
    gloo_group.start(chunk, {Operation::all_gather, padded, all});
  }

  void start_broadcasts(std::size_t chunk, const Sizes& sizes) {
    GlooGroup& gloo_group = leaders_.gloo_group(waiter_);
    Bytes rest = room_in(gloo_group.buffers(chunk).inbound, sum_of(sizes));
    const std::size_t before = sum_of(std::span(sizes).first(leaders_.own_host()));
    collect(chunk, [&](std::size_t bytes) { return rest.subspan(before, bytes); });
    for (int host = 0; const std::size_t bytes : sizes) {
      const Transfer transfer{
          .operation = Operation::broadcast, .output = rest.first(bytes), .root = host++};
      if (bytes > 0) gloo_group.start(chunk, transfer);
      rest = rest.subspan(bytes);
    }
  }

  void start_all_to_all(std::size_t chunk, const Sizes& receives) {
    GlooGroup& gloo_group = leaders_.gloo_group(waiter_);
    ChunkBuffers& buffers = gloo_group.buffers(chunk);
    const Bytes collected =
        collect(chunk, [&](std::size_t bytes) { return room_in(buffers.inbound, bytes); });
    Sizes sends(receives.size());
    for_each_piece(collected, [&](const Label& label, auto piece) {
      sends[leaders_.host_of(label.to)] += piece.size();
    });
    const Bytes sorted = room_in(buffers.outbound, collected.size());
    Sizes ends(sends.size());
    std::exclusive_scan(sends.begin(), sends.end(), ends.begin(), std::size_t{0});
    for_each_piece(collected, [&](const Label& label, auto piece) {
      std::size_t& end = ends[leaders_.host_of(label.to)];
      kernels::copy_bytes(piece, sorted.data() + std::exchange(end, end + piece.size()));
    });
    const Bytes inbound = room_in(buffers.inbound, sum_of(receives));
    gloo_group.start(chunk, {.operation = Operation::all_to_all,
                             .sent = blocks_of(sorted, sends),
                             .received = blocks_of(inbound, receives)});
  }

  Buffer land(std::size_t chunk) {
    leaders_.await(chunk, waiter_);
    const Sizes& sizes = sizes_[chunk % sizes_.size()];
    std::byte* const inbound = leaders_.gloo_group(waiter_).buffers(chunk).inbound.data();
    if (is_even(sizes)) {  // Drops the padding.
      const std::size_t padded = std::ranges::max(sizes);
      for (std::size_t host = 0, end = 0; host < sizes.size(); end += sizes[host++]) {
        kernels::copy_bytes({inbound + (host * padded), sizes[host]}, inbound + end);
      }
    }
    return Bytes(inbound, sum_of(sizes));
  }

  void hand_out(std::size_t chunk, const Buffer& landed) {
    Bytes arrived(landed.data, landed.bytes());
    std::uint64_t size = arrived.size();
    levels_.share(size, waiter_);
    if (!leaders_.includes_me()) arrived = room_in(levels_.scratch, size);
    if (levels_.local_size() > 1) levels_.host.run(broadcast_call(arrived, 0, {}), waiter_);
    for_each_piece(arrived, [&](const Label& label, std::span<const std::byte> piece) {
      if (label.to != everybody && label.to != levels_.me.rank) return;
      // A broadcast's buffer is the root's input, which may be read-only.
      const bool is_input = label.from == levels_.me.rank &&
                            call_.operation == Operation::broadcast &&
                            call_.input.whole().data == call_.output.whole().data;
      if (is_input) return;
      kernels::copy_bytes(piece.subspan(sizeof label),
                          incoming(call_, levels_.me, label.from).value().data + (chunk * width_));
    });
  }

  Hierarchy& levels_;
  Leaders& leaders_;
  const Call& call_;
  Waiter& waiter_;
  bool to_all_;
  std::size_t width_ = 0;  // The bytes of each block in a chunk.
  std::array<Sizes, tuning::chunks_in_flight> sizes_;
};

}  // namespace

void move_across(Hierarchy& levels, const Call& call, std::size_t longest, Waiter& waiter) {
  Mover(levels, call, waiter).run(longest);
}

}  // namespace instep::detail
