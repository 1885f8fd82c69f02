#include "arguments.hpp"

#include "../backend.hpp"

namespace instep::adapter {
namespace {

using Counts = std::vector<std::uint64_t>;

std::optional<std::size_t> place_of(const c10::FunctionSchema& schema,
                                    std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const auto place = schema.argumentIndexWithName(name)) return *place;
  }
  return std::nullopt;
}

/// Types that the core has no name for are counted in bytes.
detail::GuardedCall::Part part_of(const at::Tensor& tensor) {
  const DType dtype = dtype_of(tensor.scalar_type());
  const auto count = static_cast<std::uint64_t>(tensor.numel());
  return {dtype, dtype == DType::bytes ? count * tensor.itemsize() : count};
}

/// Of a list of tensors, a list of such lists, or a tensor that `splits` cuts by its rows.
Counts counts_of(const c10::IValue& blocks, const c10::IValue* splits, int ranks) {
  Counts counts;
  if (blocks.isTensor()) {
    const at::Tensor& whole = blocks.toTensor();
    const std::uint64_t count = part_of(whole).count;
    const auto rows = static_cast<std::uint64_t>(whole.dim() == 0 ? 1 : whole.size(0));
    for (const c10::IValue& size : splits->toListRef()) {
      counts.push_back(rows == 0 ? 0 : count / rows * static_cast<std::uint64_t>(size.toInt()));
    }
    if (counts.empty()) counts.assign(static_cast<std::size_t>(ranks), count / ranks);
    return std::reduce(counts.begin(), counts.end()) == count ? counts : Counts();
  }
  auto tensors = blocks.toListRef();
  if (!tensors.empty() && tensors.front().isList()) tensors = tensors.front().toListRef();
  for (const c10::IValue& tensor : tensors) counts.push_back(part_of(tensor.toTensor()).count);
  return counts;
}

}  // namespace

std::span<const Operator> c10d_operators() {
  using enum detail::Operation;
  using enum Operator::Form;
  // clang-format off
  static constexpr auto operators = std::to_array<Operator>({
    // name                              operation      own form       sends expects
    {"barrier",                          barrier,        0},
    {"monitored_barrier_",               barrier,        0, monitored},
    {"broadcast_",                       broadcast,      0},
    {"reduce_",                          reduce,         0},
    {"allreduce_",                       all_reduce,     0},
    {"allreduce_coalesced_",             all_reduce,     0, coalesced},
    {"gather_",                          gather,         1, plain,     {},   0},
    {"gather_into_tensor_",              gather,         1},
    {"allgather_",                       all_gather,     1, plain,     {},   0},
    {"_allgather_base_",                 all_gather,     1},
    {"allgather_coalesced_",             all_gather,     1, coalesced},
    {"allgather_into_tensor_coalesced_", all_gather,     1, coalesced},
    {"scatter_",                         scatter,        0, plain,     1},
    {"reduce_scatter_",                  reduce_scatter, 0, plain,     1},
    {"_reduce_scatter_base_",            reduce_scatter, 0},
    {"reduce_scatter_tensor_coalesced_", reduce_scatter, 0, coalesced},
    {"alltoall_",                        all_to_all,     1, plain,     1,    0},
    {"alltoall_base_",                   all_to_all,     1, plain,     1,    0},
    {"send",                             send,           0},
    {"recv_",                            receive,        0},
    {"recv_any_source_",                 receive,        0, from_any},
  });
  // clang-format on
  return operators;
}

Signature::Signature(const Operator& op, const c10::FunctionSchema& schema)
    : op_(op),
      size_(schema.arguments().size()),
      group_(place_of(schema, {"process_group"}).value()),
      reduction_(place_of(schema, {"reduce_op"})),
      root_(place_of(schema, {"root_rank", "dst", "src"})),
      tag_(place_of(schema, {"tag"})),
      async_(place_of(schema, {"async_op"})),
      timeout_(place_of(schema, {"timeout"})),
      input_splits_(place_of(schema, {"input_split_sizes"})),
      output_splits_(place_of(schema, {"output_split_sizes"})) {}

const at::Tensor* Signature::own_tensor(Arguments arguments) const {
  const c10::IValue& own = arguments[op_.own];
  if (own.isTensor()) return &own.toTensor();
  return own.toListRef().empty() ? nullptr : &own.toListRef().front().toTensor();
}

bool Signature::is_synchronous(Arguments arguments) const {
  return async_ && !arguments[*async_].toBool();
}

std::optional<Timeout> Signature::timeout(Arguments arguments) const {
  const std::int64_t given = timeout_ ? arguments[*timeout_].toInt() : -1;
  return given < 0 ? std::nullopt : std::optional(Timeout(given));
}

std::optional<detail::GuardedCall> Signature::call(Arguments arguments, const at::Tensor& own,
                                                   int ranks) const {
  detail::GuardedCall call;
  detail::Summary& summary = call.summary;
  summary.operation = op_.operation;
  if (!is_barrier()) {
    const auto [dtype, count] = part_of(own);
    call.count = count;
    summary.set_buffer(
        {nullptr, count, dtype, dtype == DType::bytes ? at::IntArrayRef() : own.sizes()});
  }
  if (own.is_sparse()) summary.set_label("all_reduce() of a sparse tensor");
  if (op_.form == Operator::Form::monitored) summary.set_label("monitored_barrier()");
  if (op_.form == Operator::Form::from_any) summary.root = any_source;
  if (op_.form == Operator::Form::coalesced) {
    for (const c10::IValue& further : arguments[op_.own].toListRef().slice(1)) {
      call.coalesced.push_back(part_of(further.toTensor()));
    }
  }
  if (reduction_) {
    // A factor applies to the rank's own input, so it need not be alike.
    const auto& op = object_in<c10d::ReduceOp>(arguments[*reduction_]);
    summary.reduction = op.op_ < c10d::ReduceOp::PREMUL_SUM ? op_of(op) : Op::sum;
  }
  if (tag_) summary.tag = arguments[*tag_].toInt();
  if (root_) {
    const std::int64_t root = arguments[*root_].toInt();
    if (root < 0 || root >= ranks) return std::nullopt;
    summary.root = static_cast<int>(root);
  }

  const auto read_blocks = [&](Place blocks, Place splits, Counts& counts) {
    if (!blocks) return true;
    counts = counts_of(arguments[*blocks], splits ? &arguments[*splits] : nullptr, ranks);
    // Only a root has a list. Gloo also takes several inputs, and a longer list for them.
    if (!splits && counts.size() % static_cast<std::size_t>(ranks) == 0) return true;
    return std::ssize(counts) == ranks;
  };
  if (!read_blocks(op_.sends, input_splits_, call.sends)) return std::nullopt;
  if (!read_blocks(op_.expects, output_splits_, call.expects)) return std::nullopt;
  return call;
}

}  // namespace instep::adapter
