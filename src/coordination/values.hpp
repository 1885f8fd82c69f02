// Moves values whose size only their sender knows, such as Python objects with arrays inside.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "instep/detail/call.hpp"
#include "instep/detail/function_ref.hpp"
#include "instep/group.hpp"

namespace instep::detail {

using Segments = std::vector<std::span<std::byte>>;
using ConstSegments = std::vector<std::span<const std::byte>>;

/// A value as bytes. Its header tells the receiver the sizes of its segments. Large segments move
/// without a copy, and the extra memory for small ones does not grow with their number.
struct Packed {
  std::string_view header = {};
  ConstSegments segments = {};
};

struct Outgoing {
  /// One, or one for each rank where the operation has blocks. None on a rank that does not send.
  std::vector<Packed> values = {};
  int root = 0;
  std::string terms = {};  ///< As for agree(). They must cover the root.
};

/// One, or one from each rank. None on a rank that does not receive, as a broadcast's root.
using Headers = std::span<const std::string_view>;

/// Like the sender's callback, these run on every rank, and their failure reaches all ranks.
struct Unpacker {
  /// Room for each header's segments. Skipped if no value has any.
  FunctionRef<std::vector<Segments>(Headers)> allocate;
  FunctionRef<void(Headers)> unpack;
};

/// `operation` is broadcast, gather, all_gather, scatter or all_to_all. A gather of small values
/// without segments takes three collectives.
void move_values(Group& group, Operation operation, FunctionRef<Outgoing()> pack,
                 const Unpacker& unpacker, const CallOptions& options);

/// The same for plain text.
std::vector<std::string> move_text(Group& group, Operation operation, int root,
                                   std::string_view text, const CallOptions& options);

/// Runs `work` on the lowest rank of the job, or of each host, and moves its value to the others.
/// They get one header, and the ranks that worked get none.
void move_once(Group& group, bool per_host, FunctionRef<Packed()> work, const Unpacker& unpacker,
               const CallOptions& options);

}  // namespace instep::detail
