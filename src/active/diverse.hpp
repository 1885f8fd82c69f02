// Picks samples that lie far apart, from embeddings that stay on their ranks.
//
// Both calls are collective, and return the same ids on every rank, in the order of picking: fewer
// than `count` if there are fewer. The ids do not depend on how the samples are spread over the
// ranks, nor on their order. Ties go to the lower id.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "active/acquisition.hpp"
#include "instep/group.hpp"

namespace instep::detail {

/// One rank's samples, possibly none. No id comes twice in the group, and all values are finite.
struct Candidates {
  std::span<const std::int64_t> ids;
  std::span<const float> rows;  ///< One for each id.
  std::size_t width;            ///< The same on all ranks.
};

/// Greedy k-centre: each pick is the sample farthest from its nearest centre, and becomes one.
/// `centres` holds this rank's rows of those that there are already.
std::vector<std::int64_t> pick_coreset(Group& group, const Candidates& candidates,
                                       std::span<const float> centres, std::size_t count,
                                       const CallOptions& options);

/// BADGE: k-means++ seeding on the last layer's gradients, starting from the longest. A row is a
/// `logit_gradient` of `classes` values and then the embedding; the gradient is their outer
/// product.
std::vector<std::int64_t> pick_badge(Group& group, const Candidates& candidates,
                                     std::size_t classes, std::size_t count, const Draws& draws,
                                     const CallOptions& options);

}  // namespace instep::detail
