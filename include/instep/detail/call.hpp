// What a rank asks for. Like all of detail/, this serves instep's own bindings and may change.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <utility>

#include "instep/buffer.hpp"
#include "instep/options.hpp"

namespace instep::detail {

enum class Operation : std::uint8_t {
  barrier,
  broadcast,
  reduce,
  all_reduce,
  gather,
  all_gather,
  scatter,
  reduce_scatter,
  all_to_all,
  send,
  receive,
};

/// A group runs the collectives of each sequence in order, and the two independently. A thread that
/// uses torch's group, as a checkpoint's writer does, so cannot disturb instep's own calls.
enum class Sequence : std::uint8_t { own, backend };

/// A side that the operation treats as one buffer is the `whole()` of its blocks.
struct Call {
  Operation operation = Operation::barrier;
  ConstBlocks input = {};
  Blocks output = {};
  Op reduction = Op::sum;
  int root = 0;  ///< For a message, the other rank.
  std::int64_t tag = 0;
  CallOptions options = {};
  Sequence sequence = Sequence::own;
  /// Fills a collective's input, once the calls before it have ended.
  std::function<void()> prepare = nullptr;
  /// Of a receive whose output may be a copy: the memory that its data end up in.
  std::span<const std::byte> destination = {};
};

inline Call barrier_call(const CallOptions& options) {
  return {.operation = Operation::barrier, .options = options};
}

inline Call broadcast_call(Buffer data, int root, const CallOptions& options) {
  return {.operation = Operation::broadcast,
          .input = data,
          .output = data,
          .root = root,
          .options = options};
}

inline Call reduce_call(Buffer data, Op op, int root, const CallOptions& options) {
  return {.operation = Operation::reduce,
          .input = data,
          .output = data,
          .reduction = op,
          .root = root,
          .options = options};
}

inline Call all_reduce_call(Buffer data, Op op, const CallOptions& options) {
  return {.operation = Operation::all_reduce,
          .input = data,
          .output = data,
          .reduction = op,
          .options = options};
}

inline Call gather_call(ConstBuffer input, Blocks output, int root, const CallOptions& options) {
  return {.operation = Operation::gather,
          .input = input,
          .output = std::move(output),
          .root = root,
          .options = options};
}

inline Call all_gather_call(ConstBuffer input, Blocks output, const CallOptions& options) {
  return {.operation = Operation::all_gather,
          .input = input,
          .output = std::move(output),
          .options = options};
}

inline Call scatter_call(ConstBlocks input, Buffer output, int root, const CallOptions& options) {
  return {.operation = Operation::scatter,
          .input = std::move(input),
          .output = output,
          .root = root,
          .options = options};
}

inline Call reduce_scatter_call(ConstBlocks input, Buffer output, Op op,
                                const CallOptions& options) {
  return {.operation = Operation::reduce_scatter,
          .input = std::move(input),
          .output = output,
          .reduction = op,
          .options = options};
}

inline Call all_to_all_call(ConstBlocks input, Blocks output, const CallOptions& options) {
  return {.operation = Operation::all_to_all,
          .input = std::move(input),
          .output = std::move(output),
          .options = options};
}

inline Call send_call(ConstBuffer data, int destination, std::int64_t tag,
                      const CallOptions& options) {
  return {.operation = Operation::send,
          .input = data,
          .root = destination,
          .tag = tag,
          .options = options};
}

inline Call receive_call(Buffer data, int source, std::int64_t tag, const CallOptions& options) {
  return {.operation = Operation::receive,
          .output = data,
          .root = source,
          .tag = tag,
          .options = options};
}

}  // namespace instep::detail
