#include "group/overlap.hpp"

#include <vector>

#include "instep/detail/overlap.hpp"
#include "kernels/copy.hpp"

namespace instep::detail {
namespace {

template <class Byte>
std::span<const BasicBuffer<Byte>> buffers_of(const BasicBlocks<Byte>& blocks) {
  if (blocks.listed().empty()) return {&blocks.whole(), 1};
  return blocks.listed();
}

bool has_overlap(const Call& call, Position me) {
  const bool splits = sends_blocks(call.operation) && is_sender(call, me.rank);
  const bool joins = receives_blocks(call.operation) && is_receiver(call, me.rank);
  if (!splits && !joins) return false;  // One buffer, or two that are the same.

  const auto inputs = buffers_of(call.input);
  const auto outputs = buffers_of(call.output);
  const bool is_in_place =
      outgoing(call, me, me.rank).value().data == incoming(call, me, me.rank).value().data;
  if (inputs.size() == 1 && outputs.size() == 1) {  // As most are, with no list to sort.
    const Footprint input(inputs[0].data, inputs[0].bytes(), false);
    return input.overlaps({outputs[0].data, outputs[0].bytes(), true}) &&
           (!is_in_place || (splits && joins));
  }
  std::vector<Footprint> all;
  all.reserve(2 * static_cast<std::size_t>(me.size));
  for (int rank = 0; rank < me.size; ++rank) {
    const bool is_own = rank == me.rank;
    if (is_own ? !is_in_place : splits) {
      const ConstBuffer block = outgoing(call, me, rank).value();
      all.emplace_back(block.data, block.bytes(), false, all.size());
    }
    if (is_own || joins) {
      const Buffer block = incoming(call, me, rank).value();
      all.emplace_back(block.data, block.bytes(), true, all.size());
    }
  }
  return has_conflict(all);
}

}  // namespace

void run_despite_overlap(Engine& engine, const Call& call, Position me, Waiter& waiter) {
  if (!has_overlap(call, me)) return engine.run(call, waiter);

  const std::span<const Buffer> outputs = buffers_of(call.output);
  std::vector<std::vector<std::byte>> memory;
  std::vector<Buffer> copies(outputs.begin(), outputs.end());
  for (Buffer& copy : copies) copy.data = memory.emplace_back(copy.bytes()).data();
  Call apart = call;
  apart.output = call.output.listed().empty() ? Blocks(copies.front()) : Blocks(copies);
  engine.run(apart, waiter);
  for (std::size_t i = 0; i < outputs.size(); ++i) kernels::copy_bytes(memory[i], outputs[i].data);
}

}  // namespace instep::detail
