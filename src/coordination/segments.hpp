// Moves data that lies in many pieces, such as the arrays inside a Python object.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "instep/detail/call.hpp"
#include "instep/group.hpp"

namespace instep::detail {

/// One of broadcast, gather, all_gather, scatter and all_to_all.
///
/// A sender passes one item, or one for each rank where the operation has blocks; a receiver gets
/// one, or one from each rank. Ranks that do not send or receive have none.
struct Route {
  Operation operation;
  int root;
  CallOptions options;
};

/// Receivers learn the sizes on the way.
std::vector<std::string> move_bytes(const Group& group, const Route& route,
                                    const std::vector<std::string_view>& sends);

using Segments = std::vector<Buffer>;

/// A receiver's segments have the sizes of its sender's. Large ones move without a copy, and the
/// extra memory for small ones does not grow with their number.
void move_segments(Group& group, const Route& route, const std::vector<Segments>& sends,
                   const std::vector<Segments>& receives);

}  // namespace instep::detail
