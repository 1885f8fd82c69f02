#pragma once

#include <ATen/core/Tensor.h>

#include "instep/group.hpp"

namespace instep::adapter {

/// Sums or averages a sparse COO tensor in place, in rank order.
void all_reduce_sparse(const Group& group, at::Tensor& tensor, Op op, const CallOptions& options);

}  // namespace instep::adapter
