#include "call/validate.hpp"

#include <stdexcept>
#include <string>

#include "call/summary.hpp"
#include "kernels/kernels.hpp"

namespace instep::detail {
namespace {

[[noreturn]] void refuse(const Call& call, const std::string& reason) {
  throw std::invalid_argument(std::string(name_of(call.operation)) + ": " + reason);
}

void check_rank(const Call& call, int size) {
  if (call.root >= 0 && call.root < size) return;
  if (call.operation == Operation::receive && call.root == any_source) return;
  std::string role = "root ";
  if (call.operation == Operation::send) role = "destination ";
  if (call.operation == Operation::receive) role = "source ";
  refuse(call, role + std::to_string(call.root) + " is not a rank of this group of " +
                   std::to_string(size));
}

void check_buffer(const Call& call, const ConstBuffer& buffer, const char* role) {
  const DType dtype = own_buffer(call).dtype;
  if (buffer.dtype != dtype) {
    refuse(call, std::string(role) + " holds " + std::string(name_of(buffer.dtype)) +
                     ", but the call's other data is " + std::string(name_of(dtype)));
  }
  if (buffer.data == nullptr && buffer.count != 0) refuse(call, std::string(role) + " is null");
}

template <class Byte>
void check_blocks(const Call& call, const BasicBlocks<Byte>& blocks, int size, const char* role) {
  const auto ranks = static_cast<std::size_t>(size);
  if (blocks.listed().empty()) {
    check_buffer(call, blocks.whole(), role);
    if (blocks.whole().count % ranks == 0) return;
    refuse(call, std::string(role) + " has " + std::to_string(blocks.whole().count) +
                     " elements, which do not divide among " + std::to_string(size) + " ranks");
  }
  if (blocks.listed().size() != ranks) {
    refuse(call, std::string(role) + " has " + std::to_string(blocks.listed().size()) +
                     " blocks; it needs one for each of " + std::to_string(size) + " ranks");
  }
  for (const auto& block : blocks.listed()) check_buffer(call, block, role);
}

}  // namespace

void validate(const Call& call, Position me) {
  check_rank(call, me.size);
  if (call.options.timeout && call.options.timeout->count() < 0) {
    refuse(call, "timeout is negative");
  }
  const ConstBuffer own = own_buffer(call);
  check_buffer(call, own, "the buffer");
  if (reduces(call.operation) && !kernels::is_defined(call.reduction, own.dtype)) {
    refuse(call, "op " + std::string(name_of(call.reduction)) + " is not defined for " +
                     std::string(name_of(own.dtype)));
  }
  const bool splits = sends_blocks(call.operation) && is_sender(call, me.rank);
  const bool joins = receives_blocks(call.operation) && is_receiver(call, me.rank);
  if (splits) check_blocks(call, call.input, me.size, "input");
  if (joins) check_blocks(call, call.output, me.size, "output");
  if (!splits && !joins) return;
  const auto sent = outgoing(call, me, me.rank);
  const auto expected = incoming(call, me, me.rank);
  if (sent && expected && sent->count != expected->count) {
    refuse(call, "this rank's own block has " + std::to_string(sent->count) +
                     " elements in input but " + std::to_string(expected->count) + " in output");
  }
}

}  // namespace instep::detail
