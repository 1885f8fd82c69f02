// Each host reduces into its leader; each leader reduces one share of all hosts' results.
#include <algorithm>

#include "cluster/hierarchy.hpp"

namespace instep::detail {
namespace {

/// A run of elements in a round's partial results.
struct Share {
  std::size_t first = 0;
  std::size_t count = 0;
};

class Reducer {
 public:
  Reducer(Hierarchy& levels, const Call& call, Waiter& waiter)
      : levels_(levels),
        leaders_(levels.leaders),
        call_(call),
        waiter_(waiter),
        dtype_(call.output.whole().dtype),
        widens_(dtype_ == DType::float16 || dtype_ == DType::bfloat16),
        partial_dtype_(widens_ ? DType::float32 : dtype_),
        scatters_(call.operation == Operation::reduce_scatter),
        direct_(call.operation == Operation::all_reduce && !widens_) {}

  void run(std::size_t longest) {
    const auto blocks = static_cast<std::size_t>(scatters_ ? levels_.me.size : 1);
    const std::size_t width =
        std::max<std::size_t>(1, levels_.chunk_bytes / blocks / size_of(partial_dtype_));
    for (std::size_t first = 0; first < longest / size_of(dtype_); first += width) {
      round_ = {first, width};
      const ConstBuffer mine = contribution();
      const Buffer partial =
          partials_in(leaders_.buffers().outbound, leaders_.includes_me() ? mine.count : 0);
      const Op op = call_.reduction == Op::average ? Op::sum : call_.reduction;
      levels_.host.run(
          {.operation = Operation::reduce, .input = mine, .output = partial, .reduction = op},
          waiter_);
      // What does not cross the network again needs no buffer of instep's, which saves a copy.
      const Buffer reduced = direct_ && !in_slices_ ? this_round(call_.output.whole()) : partial;
      if (leaders_.includes_me()) reduce_among_leaders(partial, reduced);
      hand_out(reduced, mine.count);
    }
  }

 private:
  template <class Byte>
  [[nodiscard]] BasicBuffer<Byte> this_round(const BasicBuffer<Byte>& block) const {
    const std::size_t first = std::min(round_.first, block.count);
    return block.slice(first, std::min(round_.count, block.count - first));
  }

  [[nodiscard]] Buffer partials_in(std::vector<std::byte>& memory, std::size_t count) const {
    return {room_in(memory, count * size_of(partial_dtype_)).data(), count, partial_dtype_};
  }

  /// This rank's input for the round, in the partial type. Also sets each host's share.
  ConstBuffer contribution() {
    std::vector<ConstBuffer> pieces;
    shares_.assign(leaders_.hosts().size(), {});
    std::size_t total = 0;
    if (scatters_) {
      for (std::size_t host = 0; host < shares_.size(); ++host) {
        shares_[host].first = total;
        for (const int rank : leaders_.hosts()[host]) {
          if (rank == levels_.me.rank) own_first_ = total - shares_[host].first;
          total += pieces.emplace_back(this_round(call_.input.at(rank, levels_.me.size))).count;
        }
        shares_[host].count = total - shares_[host].first;
      }
    } else {
      total = pieces.emplace_back(this_round(call_.input.whole())).count;
      divide_among_hosts(total);
    }
    if (pieces.size() == 1 && !widens_) return pieces.front();

    const Buffer packed = partials_in(levels_.scratch, total);
    for (std::size_t first = 0; const ConstBuffer& piece : pieces) {
      std::byte* const to = packed.slice(std::exchange(first, first + piece.count), 0).data;
      if (widens_) {
        levels_.kernels.widen(reinterpret_cast<float*>(to), piece.data, piece.count, dtype_);
      } else {
        std::copy_n(piece.data, piece.bytes(), to);
      }
    }
    return packed;
  }

  void divide_among_hosts(std::size_t total) {
    const std::size_t hosts = shares_.size();
    // If every leader reduces everything there is no second phase, which for two costs no bytes.
    in_slices_ = call_.operation == Operation::all_reduce && hosts > 2 &&
                 total * size_of(partial_dtype_) >= tuning::sliced_all_reduce_from;
    for (std::size_t host = 0; host < hosts; ++host) {
      if (in_slices_) {
        shares_[host] = {total * host / hosts,
                         (total * (host + 1) / hosts) - (total * host / hosts)};
      } else if (call_.operation == Operation::all_reduce || host == leaders_.host_of(call_.root)) {
        shares_[host] = {0, total};
      }
    }
  }

  void reduce_among_leaders(const Buffer& partial, const Buffer& reduced) {
    const auto bytes_of = [](const Buffer& buffer, Share share) {
      const Buffer part = buffer.slice(share.first, share.count);
      return std::span(part.data, part.bytes());
    };
    const std::size_t own = leaders_.own_host();
    const Share share = shares_[own];
    const Buffer received =
        partials_in(leaders_.buffers().inbound, share.count * (shares_.size() - 1));
    std::vector<std::span<std::byte>> sends;
    std::vector<std::span<std::byte>> receives;
    std::vector<const std::byte*> inputs;
    for (std::size_t host = 0, first = 0; host < shares_.size(); ++host) {
      sends.push_back(bytes_of(partial, shares_[host]));
      receives.push_back(
          host == own
              ? sends.back()
              : bytes_of(received, {std::exchange(first, first + share.count), share.count}));
      inputs.push_back(receives.back().data());
    }
    leaders_.transfer(sends, receives, waiter_);
    levels_.kernels.reduce({.output = bytes_of(reduced, share).data(),
                            .inputs = inputs.data(),
                            .input_count = static_cast<int>(inputs.size()),
                            .count = share.count,
                            .dtype = partial_dtype_,
                            .op = call_.reduction,
                            .divisor = levels_.me.size});
    if (in_slices_) leaders_.transfer(std::vector(sends.size(), sends[own]), sends, waiter_);
  }

  /// Passes this host's results from the leader to its ranks.
  void hand_out(const Buffer& reduced, std::size_t total) {
    const Share share = in_slices_ ? Share{0, total} : shares_[leaders_.own_host()];
    const Buffer output = this_round(call_.output.whole());
    const Buffer results = direct_ ? output : partials_in(levels_.scratch, share.count);
    levels_.host.run(
        {.operation = Operation::broadcast,
         .input = leaders_.includes_me() ? reduced.slice(share.first, share.count) : results,
         .output = results},
        waiter_);
    if (direct_ || !is_receiver(call_, levels_.me.rank)) return;
    const std::byte* const mine = results.slice(own_first_, output.count).data;
    if (widens_) {
      levels_.kernels.narrow(output.data, reinterpret_cast<const float*>(mine), output.count,
                             dtype_);
    } else {
      std::copy_n(mine, output.bytes(), output.data);
    }
  }

  Hierarchy& levels_;
  Leaders& leaders_;
  const Call& call_;
  Waiter& waiter_;
  DType dtype_;
  bool widens_;  // 16-bit floats cross the network as float32, to be rounded only once.
  DType partial_dtype_;
  bool scatters_;
  bool direct_;  // Whether the results are every rank's output as they are.

  Share round_;
  std::vector<Share> shares_;
  std::size_t own_first_ = 0;
  bool in_slices_ = false;
};

}  // namespace

void reduce_across(Hierarchy& levels, const Call& call, std::size_t longest, Waiter& waiter) {
  Reducer(levels, call, waiter).run(longest);
}

}  // namespace instep::detail
