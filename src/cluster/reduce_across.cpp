// Each host reduces into its leader, the leaders reduce among themselves, and each hands out.
#include <algorithm>

#include "cluster/hierarchy.hpp"
#include "kernels/copy.hpp"

namespace instep::detail {
namespace {

/// The type as which the network reduces these. Its float minima and maxima would lose a NaN.
std::optional<DType> network_type_for(DType dtype, Op op) {
  switch (dtype) {
    case DType::int8:
    case DType::uint8:
    case DType::int32:
    case DType::int64:
      return dtype;
    case DType::float32:
    case DType::float64:
      return op == Op::sum || op == Op::product ? std::optional(dtype) : std::nullopt;
    case DType::complex64:
      return op == Op::sum ? std::optional(DType::float32) : std::nullopt;
    case DType::complex128:
      return op == Op::sum ? std::optional(DType::float64) : std::nullopt;
    default:
      return std::nullopt;
  }
}

std::span<std::byte> bytes_of(const Buffer& buffer) { return {buffer.data, buffer.bytes()}; }

class Reducer {
 public:
  Reducer(Hierarchy& levels, const Call& call, std::size_t longest, Waiter& waiter)
      : levels_(levels),
        leaders_(levels.leaders),
        call_(call),
        waiter_(waiter),
        dtype_(call.output.whole().dtype),
        widens_(dtype_ == DType::float16 || dtype_ == DType::bfloat16),
        partial_dtype_(widens_ ? DType::float32 : dtype_),
        op_(call.reduction == Op::average ? Op::sum : call.reduction),
        scatters_(call.operation == Operation::reduce_scatter),
        network_dtype_(scatters_ || leaders_.hosts().size() <= tuning::most_hosts_that_trade
                           ? std::nullopt
                           : network_type_for(partial_dtype_, op_)),
        count_(longest / size_of(dtype_)) {
    const std::size_t each = size_of(partial_dtype_) * (scatters_ ? levels.me.size : 1);
    is_small_ = levels.is_small(count_ * each, tuning::small_reduction);
    // With one rank on each host there is little for the network to overlap, and messages cost.
    const std::size_t factor = std::ssize(leaders_.hosts()) == levels.me.size && !scatters_ ? 2 : 1;
    const std::size_t bytes = factor * levels.bytes_per_chunk(count_ * each / factor);
    width_ = std::max<std::size_t>(1, is_small_ ? count_ : bytes / each);
  }

  void run() {
    if (is_small_) return run_by_control_channel();
    levels_.run_chunks(chunks(), std::bind_front(&Reducer::start, this),
                       std::bind_front(&Reducer::land, this),
                       std::bind_front(&Reducer::hand_out, this), waiter_);
  }

 private:
  /// The elements of a chunk's partial results.
  struct Layout {
    std::size_t total = 0;
    std::vector<std::size_t> counts;  ///< Those that each host reduces, if the network cannot.
    std::size_t host_first = 0;
    std::size_t own_first = 0;  ///< Of this rank's block of a reduce_scatter, within its host's.
  };

  [[nodiscard]] std::size_t chunks() const { return (count_ + width_ - 1) / width_; }

  template <class Byte>
  [[nodiscard]] BasicBuffer<Byte> part_of(const BasicBuffer<Byte>& block, std::size_t chunk) const {
    const std::size_t first = std::min(chunk * width_, block.count);
    return block.slice(first, std::min(width_, block.count - first));
  }

  [[nodiscard]] Buffer partials_in(std::vector<std::byte>& memory, std::size_t count) const {
    return {room_in(memory, count * size_of(partial_dtype_)).data(), count, partial_dtype_};
  }

  /// This rank's input for the chunk, in the order of the hosts that are to get it.
  [[nodiscard]] std::vector<ConstBuffer> pieces_of(std::size_t chunk) const {
    if (!scatters_) return {part_of(call_.input.whole(), chunk)};
    std::vector<ConstBuffer> pieces;
    for (const Ranks& host : leaders_.hosts()) {
      for (const int rank : host) {
        pieces.push_back(part_of(call_.input.at(rank, levels_.me.size), chunk));
      }
    }
    return pieces;
  }

  [[nodiscard]] Layout layout_of(std::size_t chunk) const {
    const std::vector<ConstBuffer> pieces = pieces_of(chunk);
    const std::size_t hosts = leaders_.hosts().size();
    Layout layout;
    if (!scatters_) {
      layout.total = pieces.front().count;
      for (std::size_t host = 0; host < hosts; ++host) {
        layout.counts.push_back((layout.total + host) / hosts);
      }
      return layout;
    }
    for (auto piece = pieces.begin(); const Ranks& host : leaders_.hosts()) {
      const std::size_t first = layout.total;
      for (const int rank : host) {
        if (rank == levels_.me.rank) {
          layout.host_first = first;
          layout.own_first = layout.total - first;
        }
        layout.total += (piece++)->count;
      }
      layout.counts.push_back(layout.total - first);
    }
    return layout;
  }

  void pack(const std::vector<ConstBuffer>& pieces, std::byte* to) const {
    for (const ConstBuffer& piece : pieces) {
      if (widens_) {
        levels_.kernels.widen(reinterpret_cast<float*>(to), piece.data, piece.count, dtype_);
      } else {
        kernels::copy_bytes({piece.data, piece.bytes()}, to);
      }
      to += piece.count * size_of(partial_dtype_);
    }
  }

  /// `partial` is empty on all but the leader.
  void reduce_on_host(std::size_t chunk, std::size_t total, const Buffer& partial) {
    const std::vector<ConstBuffer> pieces = pieces_of(chunk);
    if (levels_.local_size() == 1) return pack(pieces, partial.data);
    ConstBuffer mine = pieces.front();
    if (scatters_ || widens_) {
      const Buffer packed = partials_in(levels_.scratch, total);
      pack(pieces, packed.data);
      mine = packed;
    }
    levels_.host.run(
        {.operation = Operation::reduce, .input = mine, .output = partial, .reduction = op_},
        waiter_);
  }

  void reduce(const std::vector<const std::byte*>& inputs, const Buffer& output, Op op) const {
    levels_.kernels.reduce({.output = output.data,
                            .inputs = inputs.data(),
                            .input_count = static_cast<int>(inputs.size()),
                            .count = output.count,
                            .dtype = partial_dtype_,
                            .op = op,
                            .divisor = levels_.me.size});
  }

  void run_by_control_channel() {
    const Layout layout = layout_of(0);
    std::string sums(leaders_.includes_me() ? layout.total * size_of(partial_dtype_) : 0, '\0');
    const auto buffer_of = [&](std::string& bytes) {
      return Buffer(bytes.data(), bytes.size() / size_of(partial_dtype_), partial_dtype_);
    };
    reduce_on_host(0, layout.total, buffer_of(sums));
    if (!leaders_.includes_me()) return hand_out(0, {});
    const auto merge = [&](std::string first, std::string second) {
      reduce({buffer_of(first).data, buffer_of(second).data}, buffer_of(first), op_);
      return first;
    };
    sums = leaders_.combine(std::move(sums), merge, waiter_);
    hand_out(0, buffer_of(sums).slice(layout.host_first, count_for_host(layout)));
  }

  [[nodiscard]] std::size_t count_for_host(const Layout& layout) const {
    return scatters_ ? layout.counts[leaders_.own_host()] : layout.total;
  }

  /// Whether the output has the type and place of the results.
  [[nodiscard]] bool is_direct() const {
    return call_.operation == Operation::all_reduce && !widens_;
  }

  /// Where a leader's partial results lie while they travel.
  [[nodiscard]] Buffer partials_of(std::size_t chunk, const Layout& layout) const {
    return lends_ ? part_of(call_.output.whole(), chunk)
                  : partials_in(gloo_group_->buffers(chunk).outbound, layout.total);
  }

  /// Those partial results, by the hosts that reduce them.
  [[nodiscard]] LeaderBlocks shares_of(std::size_t chunk, const Layout& layout) const {
    std::vector<std::size_t> sizes = layout.counts;
    for (std::size_t& each : sizes) each *= size_of(partial_dtype_);
    return blocks_of(bytes_of(partials_of(chunk, layout)), sizes);
  }

  /// The room for each host's partial results of this host's share.
  [[nodiscard]] LeaderBlocks terms_of(std::size_t chunk, const Layout& layout) const {
    const std::size_t bytes = layout.counts[leaders_.own_host()] * size_of(partial_dtype_);
    const std::vector sizes(layout.counts.size(), bytes);
    return blocks_of(room_in(gloo_group_->buffers(chunk).inbound, bytes * sizes.size()), sizes);
  }

  void trade(std::size_t chunk, LeaderBlocks sent, LeaderBlocks received) const {
    sent[leaders_.own_host()] = received[leaders_.own_host()] = {};
    gloo_group_->start(chunk, {.operation = Operation::all_to_all,
                               .sent = std::move(sent),
                               .received = std::move(received),
                               .is_lent = lends_});
  }

  void start(std::size_t chunk) {
    const Layout layout = layout_of(chunk);
    if (!leaders_.includes_me())
      return reduce_on_host(chunk, layout.total, {nullptr, 0, partial_dtype_});
    if (chunk == 0) {
      gloo_group_ = &leaders_.gloo_group(waiter_);
      lends_ =
          levels_.local_size() == 1 && is_direct() && !network_dtype_ && gloo_group_->can_borrow();
    }
    const Buffer partials = partials_of(chunk, layout);
    reduce_on_host(chunk, layout.total, partials);
    if (!network_dtype_) return trade(chunk, shares_of(chunk, layout), terms_of(chunk, layout));
    gloo_group_->start(chunk, {.operation = Operation::all_reduce,
                               .output = bytes_of(partials),
                               .dtype = *network_dtype_,
                               .reduction = op_});
  }

  /// Reduces this host's share in its place and, unless the call scatters, trades it for the
  /// others.
  void finish_share(std::size_t chunk) {
    leaders_.await(chunk, waiter_);
    const Layout layout = layout_of(chunk);
    const LeaderBlocks shares = shares_of(chunk, layout);
    const std::size_t own = leaders_.own_host();
    std::vector<const std::byte*> inputs;
    for (const std::span<std::byte> term : terms_of(chunk, layout)) inputs.push_back(term.data());
    inputs[own] = shares[own].data();
    reduce(inputs, {shares[own].data(), layout.counts[own], partial_dtype_}, op_);
    if (!scatters_) trade(chunk, LeaderBlocks(shares.size(), shares[own]), shares);
  }

  Buffer land(std::size_t chunk) {
    // The next chunk's share goes too, so that the link is busy while this one is handed out.
    while (!network_dtype_ && finished_ < std::min(chunk + 2, chunks())) finish_share(finished_++);
    leaders_.await(chunk, waiter_);
    const Layout layout = layout_of(chunk);
    return partials_of(chunk, layout).slice(layout.host_first, count_for_host(layout));
  }

  /// Passes this host's results from the leader, which has `reduced`, to its ranks.
  void hand_out(std::size_t chunk, const Buffer& reduced) {
    const Layout layout = layout_of(chunk);
    const bool leads = leaders_.includes_me();
    if (leads && call_.reduction == Op::average) reduce({reduced.data}, reduced, Op::average);
    const Buffer output = part_of(call_.output.whole(), chunk);
    Buffer results = reduced;
    if (levels_.local_size() > 1) {
      results = is_direct() ? output : partials_in(levels_.scratch, count_for_host(layout));
      levels_.host.run({.operation = Operation::broadcast,
                        .input = leads ? reduced : results,
                        .output = results},
                       waiter_);
    }
    if (!is_receiver(call_, levels_.me.rank)) return;
    const std::byte* const mine = results.slice(layout.own_first, output.count).data;
    if (widens_) {
      levels_.kernels.narrow(output.data, reinterpret_cast<const float*>(mine), output.count,
                             dtype_);
    } else {
      kernels::copy_bytes({mine, output.bytes()}, output.data);
    }
  }

  Hierarchy& levels_;
  Leaders& leaders_;
  const Call& call_;
  Waiter& waiter_;
  DType dtype_;
  bool widens_;  // 16-bit floats cross the network as float32, to be rounded only once.
  DType partial_dtype_;
  Op op_;
  bool scatters_;
  std::optional<DType> network_dtype_;  // None if the leaders trade shares and reduce them.
  std::size_t count_;
  bool is_small_ = false;
  std::size_t width_ = 0;            // The elements of each block in a chunk.
  GlooGroup* gloo_group_ = nullptr;  // On a leader, from the first chunk on.
  bool lends_ = false;  // A host with one rank needs no copy: the network works in its output.
  std::size_t finished_ = 0;  // The chunks whose share this host has reduced.
};

}  // namespace

void reduce_across(Hierarchy& levels, const Call& call, std::size_t longest, Waiter& waiter) {
  Reducer(levels, call, longest, waiter).run();
}

}  // namespace instep::detail
