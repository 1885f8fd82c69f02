// Statistics of the clients' models that a few bad ones cannot move far.
#pragma once

#include <span>
#include <vector>

#include "federated/flat.hpp"

namespace instep::detail {

/// The models of one round, at least one. They stay with the ranks that trained them; a rank sees
/// the others' only for one block of coordinates at a time. Results do not depend on the ranks.
struct Cohort {
  std::vector<flat::Tensors> own;
  std::vector<std::size_t> counts;  ///< Of each rank's models.
  std::size_t length;               ///< Of a model as a vector.
};

/// Collective. Rank 0's `result` becomes each coordinate's mean without its `cut` lowest and `cut`
/// highest values.
void trimmed_mean(Group& group, const Cohort& cohort, std::size_t cut, std::span<double> result,
                  const CallOptions& options);

/// Collective. For each model, in rank order, the sum of the squared distances to its `neighbours`
/// nearest others.
std::vector<double> krum_scores(Group& group, const Cohort& cohort, std::size_t neighbours,
                                const CallOptions& options);

}  // namespace instep::detail
