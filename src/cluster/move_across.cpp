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
    const std::size_t width = std::max(tuning::cache_line, levels_.chunk_bytes / blocks);
    for (std::size_t first = 0; first < longest; first += width) {
      std::span<std::byte> bundle = collect(pack(first, width));
      if (leaders_.includes_me()) bundle = cross(bundle);
      unpack(hand_out(bundle), first);
    }
  }

 private:
  std::span<std::byte> pack(std::size_t first, std::size_t width) {
    std::size_t size = 0;
    const auto add = [&](int to, int address) {
      const auto block = outgoing(call_, levels_.me, to);
      if (!block || block->bytes() <= first) return;
      const Label label{levels_.me.rank, address, std::min(width, block->bytes() - first)};
      std::byte* const at =
          room_in(levels_.scratch, size + sizeof label + label.bytes).data() + size;
      std::memcpy(at, &label, sizeof label);
      std::memcpy(at + sizeof label, block->data + first, label.bytes);
      size += sizeof label + label.bytes;
    };
    if (to_all_) add(levels_.me.rank, everybody);
    for (int to = 0; !to_all_ && to < levels_.me.size; ++to) add(to, to);
    return room_in(levels_.scratch, size);
  }

  /// Returns the whole host's bundles on the leader.
  std::span<std::byte> collect(std::span<std::byte> mine) {
    if (levels_.local_size() == 1) return mine;
    std::vector<std::size_t> sizes(levels_.local_size());
    const std::size_t size = mine.size();
    levels_.host.run(gather_call(std::span(&size, 1), std::span(sizes), 0, {}), waiter_);
    const auto all = room_in(leaders_.buffers().inbound, std::reduce(sizes.begin(), sizes.end()));
    levels_.host.run(gather_call(mine, Blocks(all, sizes), 0, {}), waiter_);
    return all;
  }

  /// Returns the pieces for this host from all hosts.
  std::span<std::byte> cross(std::span<const std::byte> collected) {
    const auto sends = sort_by_host(collected);
    std::vector<HostDigest> sizes;
    sizes.reserve(sends.size());
    for (const auto& bundle : sends) sizes.push_back({.digest = {.longest = bundle.size()}});
    sizes = leaders_.exchange(std::move(sizes), waiter_);

    std::size_t total = 0;
    for (const auto& [size, began] : sizes) total += size.longest;
    const auto arrived = room_in(leaders_.buffers().inbound, total);
    std::vector<std::span<std::byte>> receives;
    receives.reserve(sizes.size());
    for (std::size_t first = 0; const auto& [size, began] : sizes) {
      receives.push_back(arrived.subspan(std::exchange(first, first + size.longest), size.longest));
    }
    kernels::copy_bytes(sends[leaders_.own_host()], receives[leaders_.own_host()].data());
    leaders_.transfer(sends, receives, waiter_);
    return arrived;
  }

  std::vector<std::span<std::byte>> sort_by_host(std::span<const std::byte> collected) {
    const auto sorted = room_in(leaders_.buffers().outbound, collected.size());
    std::vector bundles(leaders_.hosts().size(), sorted);
    if (to_all_) {
      kernels::copy_bytes(collected, sorted.data());
      return bundles;
    }
    std::vector<std::vector<std::span<const std::byte>>> pieces(bundles.size());
    for_each_piece(collected, [&](const Label& label, auto piece) {
      pieces[leaders_.host_of(label.to)].push_back(piece);
    });
    std::byte* end = sorted.data();
    for (std::size_t host = 0; host < bundles.size(); ++host) {
      std::byte* const begin = end;
      for (const auto& piece : pieces[host]) end = kernels::copy_bytes(piece, end);
      bundles[host] = {begin, end};
    }
    return bundles;
  }

  std::span<std::byte> hand_out(std::span<std::byte> arrived) {
    std::uint64_t size = arrived.size();
    levels_.share(size, waiter_);
    if (!leaders_.includes_me()) arrived = room_in(levels_.scratch, size);
    levels_.host.run(broadcast_call(arrived, 0, {}), waiter_);
    return arrived;
  }

  void unpack(std::span<const std::byte> arrived, std::size_t first) const {
    for_each_piece(arrived, [&](const Label& label, std::span<const std::byte> piece) {
      if (label.to != everybody && label.to != levels_.me.rank) return;
      // A broadcast's buffer is the root's input, which may be read-only.
      const bool is_input = label.from == levels_.me.rank &&
                            call_.operation == Operation::broadcast &&
                            call_.input.whole().data == call_.output.whole().data;
      if (is_input) return;
      kernels::copy_bytes(piece.subspan(sizeof label),
                          incoming(call_, levels_.me, label.from).value().data + first);
    });
  }

  Hierarchy& levels_;
  Leaders& leaders_;
  const Call& call_;
  Waiter& waiter_;
  bool to_all_;
};

}  // namespace

void move_across(Hierarchy& levels, const Call& call, std::size_t longest, Waiter& waiter) {
  Mover(levels, call, waiter).run(longest);
}

}  // namespace instep::detail
