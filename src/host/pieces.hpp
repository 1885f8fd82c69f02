// Cutting blocks into pieces, and what every algorithm of a host does with one.
#pragma once

#include <algorithm>
#include <span>

#include "call/routes.hpp"
#include "call/tuning.hpp"
#include "kernels/copy.hpp"
#include "kernels/kernels.hpp"

namespace instep::detail {

constexpr std::size_t round_up(std::size_t bytes, std::size_t unit) {
  return (bytes + unit - 1) / unit * unit;
}

/// The part of `buffer` from byte `first` on, at most `bytes` long.
template <class Byte>
std::span<Byte> part_of(const BasicBuffer<Byte>& buffer, std::size_t first, std::size_t bytes) {
  const std::size_t total = buffer.bytes();
  if (first >= total) return {};
  return {buffer.data + first, std::min(bytes, total - first)};
}

/// One rank's share of an all-reduce of `bytes`, in whole cache lines.
constexpr std::size_t slice_bytes(std::size_t bytes, int ranks) {
  const auto count = static_cast<std::size_t>(ranks);
  return round_up((bytes + count - 1) / count, tuning::cache_line);
}

/// What a sender has for rank `to`.
inline ConstBuffer block_for(const Call& call, int to, int ranks) {
  return sends_blocks(call.operation) ? call.input.at(to, ranks) : call.input.whole();
}

/// Where a receiver keeps what rank `from` sends.
inline Buffer block_from(const Call& call, int from, int ranks) {
  return receives_blocks(call.operation) ? call.output.at(from, ranks) : call.output.whole();
}

inline bool sends_to_others(const Call& call, Position me) {
  return me.size > 1 && is_sender(call, me.rank) &&
         !(only_root_receives(call.operation) && me.rank == call.root);
}

/// Reduces one input of each rank, in their order, into `output` and `copies`.
inline void reduce_piece(const kernels::Kernels& kernels, const Call& call,
                         std::span<const std::byte* const> inputs, std::span<std::byte> output,
                         std::span<std::byte* const> copies = {}) {
  const DType dtype = call.output.whole().dtype;
  kernels.reduce({.output = output.data(),
                  .inputs = inputs.data(),
                  .input_count = static_cast<int>(inputs.size()),
                  .count = output.size() / size_of(dtype),
                  .dtype = dtype,
                  .op = call.reduction,
                  .divisor = static_cast<int>(inputs.size()),
                  .copies = copies.data(),
                  .copy_count = static_cast<int>(copies.size())});
}

/// Fills a piece of a call's outputs, which have `output_bytes` in all.
inline void copy_piece(const kernels::Kernels& kernels, const std::byte* source,
                       std::span<std::byte> piece, std::size_t output_bytes) {
  if (output_bytes >= tuning::beyond_cache_from && !piece.empty() && source != piece.data()) {
    kernels.copy_past_cache(piece.data(), source, piece.size());
  } else {
    kernels::copy_bytes({source, piece.size()}, piece.data());
  }
}

/// The size of a receiver's outputs, if all are like `block`.
inline std::size_t output_bytes(const Call& call, const Buffer& block, int ranks) {
  return block.bytes() * static_cast<std::size_t>(receives_blocks(call.operation) ? ranks : 1);
}

/// Fills this rank's outputs, if it has any, from whole blocks. `source_of(from, bytes)` says where
/// a peer's lies, and `inputs` is room for a pointer to each rank's.
template <class Source>
void receive_whole(const kernels::Kernels& kernels, const Call& call, Position me,
                   std::span<const std::byte*> inputs, Source source_of) {
  if (!is_receiver(call, me.rank)) return;
  // This rank's own block goes first, before anything overwrites it.
  for (int turn = 0, from = me.rank; turn < me.size; ++turn, ++from) {
    if (from == me.size) from = 0;
    if (!is_sender(call, from)) continue;
    const Buffer block = block_from(call, from, me.size);
    const std::byte* const source =
        from == me.rank ? block_for(call, from, me.size).data : source_of(from, block.bytes());
    if (reduces(call.operation)) {
      inputs[static_cast<std::size_t>(from)] = source;
    } else {
      copy_piece(kernels, source, {block.data, block.bytes()}, output_bytes(call, block, me.size));
    }
  }
  const Buffer& output = call.output.whole();
  if (reduces(call.operation)) reduce_piece(kernels, call, inputs, {output.data, output.bytes()});
}

}  // namespace instep::detail
