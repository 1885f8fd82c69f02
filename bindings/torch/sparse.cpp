#include "sparse.hpp"

#include <ATen/ATen.h>

#include "instep/detail/access.hpp"
#include "staging.hpp"

namespace instep::adapter {
namespace {

void all_gather(const Group& group, ConstBuffer input, Blocks output, const CallOptions& options) {
  detail::Call call = detail::all_gather_call(input, std::move(output), options);
  call.sequence = detail::Sequence::backend;
  detail::Access::run(group, call);
}

/// Every rank's rows, one after another.
at::Tensor all_rows(const Group& group, const at::Tensor& rows,
                    const std::vector<std::int64_t>& counts, const CallOptions& options) {
  std::vector<std::int64_t> shape = rows.sizes().vec();
  shape.front() = std::reduce(counts.begin(), counts.end());
  at::Tensor all = at::empty(shape, at::TensorOptions(rows.dtype()));
  Staging staging;
  all_gather(group, staging.input(rows.cpu().contiguous().resolve_conj().resolve_neg(), "tensor"),
             staging.outputs(all.split_with_sizes(counts), "tensor"), options);
  return all;
}

}  // namespace

void all_reduce_sparse(const Group& group, at::Tensor& tensor, Op op, const CallOptions& options) {
  TORCH_CHECK_VALUE(tensor.is_sparse(), "tensor must be a sparse COO tensor");
  TORCH_CHECK_VALUE(
      op == Op::sum || (op == Op::average && !at::isIntegralType(tensor.scalar_type(), true)),
      "op must be SUM for a sparse tensor, or AVG if it holds floats");
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const CallOptions named = options.with_label(
      c10::str("all_reduce(", name_of(op), ", sparse ", tensor.scalar_type(), tensor.sizes(), ", ",
               tensor.sparse_dim(), " sparse dimensions)"));
  const at::Tensor mine = tensor.coalesce();
  const std::int64_t count = mine._nnz();
  std::vector<std::int64_t> counts(static_cast<std::size_t>(group.size()));
  all_gather(group, std::span(&count, 1), std::span(counts), named);
  const at::Tensor indices = all_rows(group, mine._indices().t(), counts, named).t();
  at::Tensor values = all_rows(group, mine._values(), counts, named);
  if (at::isReducedFloatingType(values.scalar_type())) values = values.to(at::kFloat);

  // A rank holds each index once, so adding rank by rank fixes the order of every sum.
  const auto part = [&](std::int64_t first, std::int64_t rows) {
    return at::_sparse_coo_tensor_unsafe(indices.narrow(1, first, rows).contiguous(),
                                         values.narrow(0, first, rows), tensor.sizes(),
                                         values.options().layout(at::kSparse))
        ._coalesced_(true);
  };
  at::Tensor sum = part(0, 0);
  for (std::int64_t first = 0; const std::int64_t rows : counts) {
    sum = sum.add(part(std::exchange(first, first + rows), rows));
  }
  sum = sum.coalesce();
  if (op == Op::average) sum._values().div_(group.size());
  tensor.copy_(sum.to(tensor.options()));
}

}  // namespace instep::adapter
