#include "call/digest.hpp"

namespace instep::detail {

std::uint64_t hash_with(std::uint64_t seed, std::uint64_t value) {
  // Twice multiplying by an odd number and folding the high bits down.
  std::uint64_t mixed = ((seed + 1) * 0x9E3779B97F4A7C15U) ^ value;
  mixed = (mixed ^ (mixed >> 32U)) * 0xD6E8FEB86659FD93U;
  mixed = (mixed ^ (mixed >> 32U)) * 0xD6E8FEB86659FD93U;
  return mixed ^ (mixed >> 32U);
}

std::uint64_t hash_with(std::uint64_t seed, std::string_view text) {
  for (const char letter : text) seed = hash_with(seed, static_cast<unsigned char>(letter));
  return seed;
}

std::uint64_t signature_of(const ConstBuffer& buffer) {
  if (buffer.count <= 1 || buffer.shape.empty()) return buffer.count;
  std::uint64_t signature = 0;
  for (const std::int64_t dimension : buffer.shape) {
    const auto extent = static_cast<std::uint64_t>(dimension);
    if (extent != 1) signature = signature == 0 ? extent : hash_with(signature, extent);
  }
  return signature;
}

CallDigest digest_of(const Call& call, Position me) {
  const ConstBuffer own = own_buffer(call);
  const std::uint64_t kind = kind_of(call.operation, own.dtype, call.reduction, call.root);
  CallDigest digest{.fingerprint = hash_with(kind, call.options.label)};
  if (!sends_blocks(call.operation) && !receives_blocks(call.operation)) {
    digest.fingerprint = hash_with(digest.fingerprint, signature_of(own));
    digest.longest = own.bytes();
    return digest;
  }
  const auto hash_of = [](int from, int to, std::uint64_t signature) {
    const auto pair = static_cast<std::uint64_t>(from) << 32U | static_cast<std::uint64_t>(to);
    return hash_with(pair, signature);
  };
  // Equal blocks have one signature, which is worked out once.
  const bool sends_alike = call.input.listed().empty();
  const bool expects_alike = call.output.listed().empty();
  std::optional<std::uint64_t> sent;
  std::optional<std::uint64_t> expected;
  for (int peer = 0; peer < me.size; ++peer) {
    if (is_sender(call, me.rank) && is_receiver(call, peer)) {
      if (!sent || !sends_alike) {
        const ConstBuffer block = outgoing(call, me, peer).value();
        sent = signature_of(block);
        digest.longest = std::max<std::uint64_t>(digest.longest, block.bytes());
      }
      digest.balance += hash_of(me.rank, peer, *sent);
    }
    if (is_sender(call, peer) && is_receiver(call, me.rank)) {
      if (!expected || !expects_alike) expected = signature_of(incoming(call, me, peer).value());
      digest.balance -= hash_of(peer, me.rank, *expected);
    }
  }
  return digest;
}

}  // namespace instep::detail
