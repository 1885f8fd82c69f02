// Who sends what to whom in a collective call.
#pragma once

#include <optional>

#include "instep/detail/call.hpp"

namespace instep::detail {

struct Position {
  int rank;
  int size;
};

constexpr bool reduces(Operation operation) {
  return operation == Operation::reduce || operation == Operation::all_reduce ||
         operation == Operation::reduce_scatter;
}

constexpr bool only_root_sends(Operation operation) {
  return operation == Operation::broadcast || operation == Operation::scatter;
}

constexpr bool only_root_receives(Operation operation) {
  return operation == Operation::reduce || operation == Operation::gather;
}

constexpr bool is_message(Operation operation) {
  return operation == Operation::send || operation == Operation::receive;
}

/// Whether a sender has a different block for each receiver.
constexpr bool sends_blocks(Operation operation) {
  return operation == Operation::scatter || operation == Operation::reduce_scatter ||
         operation == Operation::all_to_all;
}

/// Whether a receiver has a different block for each sender.
constexpr bool receives_blocks(Operation operation) {
  return operation == Operation::gather || operation == Operation::all_gather ||
         operation == Operation::all_to_all;
}

inline bool is_sender(const Call& call, int rank) {
  return call.operation != Operation::barrier &&
         (!only_root_sends(call.operation) || rank == call.root);
}

inline bool is_receiver(const Call& call, int rank) {
  return call.operation != Operation::barrier &&
         (!only_root_receives(call.operation) || rank == call.root);
}

/// The one buffer that every rank of such a call has; for all_to_all, all that it sends.
inline ConstBuffer own_buffer(const Call& call) {
  const bool is_output = only_root_sends(call.operation) ||
                         call.operation == Operation::reduce_scatter ||
                         call.operation == Operation::receive;
  return is_output ? ConstBuffer(call.output.whole()) : call.input.whole();
}

/// Equal blocks have no shape of their own, so they take that of the rank's own buffer.
template <class Byte>
BasicBuffer<Byte> block_of(const BasicBlocks<Byte>& blocks, const Call& call, int rank, int size) {
  BasicBuffer<Byte> block = blocks.at(rank, size);
  if (blocks.listed().empty() && call.operation != Operation::all_to_all) {
    block.shape = own_buffer(call).shape;
  }
  return block;
}

inline std::optional<ConstBuffer> outgoing(const Call& call, Position me, int to) {
  if (!is_sender(call, me.rank) || !is_receiver(call, to)) return std::nullopt;
  return sends_blocks(call.operation) ? block_of(call.input, call, to, me.size)
                                      : call.input.whole();
}

inline std::optional<Buffer> incoming(const Call& call, Position me, int from) {
  if (!is_sender(call, from) || !is_receiver(call, me.rank)) return std::nullopt;
  return receives_blocks(call.operation) ? block_of(call.output, call, from, me.size)
                                         : call.output.whole();
}

}  // namespace instep::detail
