#include "backend.hpp"

#include <array>

#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include "guard/guarded_work.hpp"
#include "sparse.hpp"

namespace instep::adapter {
namespace {

using c10d::OpType;
using Handle = Backend::Handle;
using Tensors = Backend::Tensors;

template <class Item>
Item& only(std::vector<Item>& items, const char* name) {
  TORCH_CHECK_VALUE(items.size() == 1, name, " must have exactly one entry, not ", items.size());
  return items.front();
}

int root_of(std::int64_t root) {
  return static_cast<int>(std::clamp<std::int64_t>(root, INT_MIN, INT_MAX));
}

void check_pairs(const Tensors& outputs, const Tensors& inputs) {
  TORCH_CHECK_VALUE(outputs.size() == inputs.size(), "outputs has ", outputs.size(),
                    " tensors, but inputs has ", inputs.size());
}

Tensors flattened(const Backend::TensorLists& lists) {
  Tensors all;
  for (const Tensors& list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

/// Cuts `whole` along its first dimension, evenly if `splits` is empty.
template <class Byte>
BasicBlocks<Byte> split_rows(const BasicBuffer<Byte>& whole, std::vector<std::int64_t> splits,
                             int ranks, const char* name) {
  const std::int64_t rows = whole.shape.empty() ? 1 : whole.shape.front();
  if (splits.empty()) {
    TORCH_CHECK_VALUE(rows % ranks == 0, "without ", name, " the ", rows,
                      " rows must divide among the ", ranks, " ranks");
    return whole;
  }
  TORCH_CHECK_VALUE(std::ssize(splits) == ranks && std::ranges::min(splits) >= 0 &&
                        std::ranges::max(splits) <= rows &&
                        std::reduce(splits.begin(), splits.end()) == rows,
                    name, " must have a size for each of ", ranks, " ranks, adding up to ", rows);
  const std::size_t row = rows == 0 ? 0 : whole.count / static_cast<std::size_t>(rows);
  std::vector<BasicBuffer<Byte>> blocks;
  for (std::size_t first = 0; const std::int64_t size : splits) {
    first += blocks.emplace_back(whole.slice(first, static_cast<std::size_t>(size) * row)).count;
  }
  return blocks;
}

}  // namespace

Op op_of(const c10d::ReduceOp& op) {
  switch (op.op_) {
      // clang-format off
    case c10d::ReduceOp::SUM: return Op::sum;
    case c10d::ReduceOp::AVG: return Op::average;
    case c10d::ReduceOp::PRODUCT: return Op::product;
    case c10d::ReduceOp::MIN: return Op::min;
    case c10d::ReduceOp::MAX: return Op::max;
    case c10d::ReduceOp::BAND: return Op::bit_and;
    case c10d::ReduceOp::BOR: return Op::bit_or;
    case c10d::ReduceOp::BXOR: return Op::bit_xor;
    // clang-format on
    default:
      throw std::invalid_argument("op must be SUM, AVG, PRODUCT, MIN, MAX, BAND, BOR or BXOR");
  }
}

Backend::Backend(Group group, std::chrono::milliseconds timeout)
    : c10d::Backend(group.rank(), group.size()), group_(std::move(group)), timeout_(timeout) {}

Backend::Plan::Plan(const Backend& backend, std::chrono::milliseconds timeout, bool is_async)
    : asynchronous(is_async) {
  options.timeout =
      timeout == c10d::kUnsetTimeout ? backend.timeout_.load(std::memory_order_relaxed) : timeout;
}

Op Backend::Plan::reduction(const c10d::ReduceOp& op, const at::Tensor& like) {
  const Op found = op_of(op);
  if (found == Op::average && is_narrow_integer(like)) {
    staging.widen_integers();
    options.label = c10::str("the average of ", like.scalar_type());  // Ranks still compare types.
  }
  return found;
}

/// A copy, since splitting a group changes the options that it takes from its parent.
c10::intrusive_ptr<Backend::Options> Backend::getBackendOptions() {
  return c10::make_intrusive<Options>("instep", timeout_.load(std::memory_order_relaxed));
}

c10d::ErrorType Backend::getError() {
  const std::exception_ptr failure = detail::Access::failure(group_);
  if (!failure) return c10d::ErrorType::SUCCESS;
  try {
    std::rethrow_exception(failure);
  } catch (const TimeoutError&) {
    return c10d::ErrorType::TIMEOUT;
  } catch (const PeerLostError&) {
    return c10d::ErrorType::REMOTE_ERROR;
  } catch (const Error&) {
    return c10d::ErrorType::COMM_ERROR;
  }
}

/// Only the members take part, and they join as those of any subgroup do.
c10::intrusive_ptr<c10d::Backend> Backend::split(const c10::intrusive_ptr<c10d::Store>& store,
                                                 const std::vector<int>& ranks,
                                                 const c10::intrusive_ptr<Options>& options) {
  std::vector<std::int64_t> job_ranks;
  for (const int rank : ranks) {
    TORCH_CHECK_VALUE(rank >= 0 && rank < size_, "ranks has ", rank,
                      ", which is not a rank of this group of ", size_);
    job_ranks.push_back(detail::Access::job_rank(group_, rank));
  }
  const auto me = std::ranges::find(ranks, rank_);
  if (me == ranks.end()) return nullptr;
  const auto holder = c10::make_intrusive<c10d::ProcessGroup>(
      store, static_cast<int>(me - ranks.begin()), static_cast<int>(ranks.size()));
  torch::jit::Stack arguments{holder, options->group_name, job_ranks, options->timeout.count()};
  c10::Dispatcher::singleton().findSchemaOrThrow("instep::join", "").callBoxed(arguments);
  return holder->getBackend(c10::DeviceType::CPU);
}

at::Tensor Backend::allocateTensor(long count, at::TensorOptions options) {
  if (!options.device().is_cpu() || count <= 0) return at::empty({count}, options);
  auto memory = detail::Access::allocate(
      group_, static_cast<std::size_t>(count) * options.dtype().itemsize());
  std::byte* const data = memory.get();
  return at::from_blob(data, {count}, [held = std::move(memory)](void*) {}, options);
}

std::uint64_t Backend::getSequenceNumberForGroup() {
  return calls_.load(std::memory_order_relaxed);
}

Handle Backend::execute(Plan& plan, OpType type, const char* title, const Tensors& inputs,
                        Tensors results) {
  calls_.fetch_add(1, std::memory_order_relaxed);
  auto work = c10::make_intrusive<TorchWork>(rank_, type, title, inputs, std::move(results));
  try {
    const bool is_message = c10d::isP2POp(type);
    for (detail::Call& call : plan.calls) call.sequence = detail::Sequence::backend;
    if (!plan.calls.empty() && (is_message || (plan.asynchronous && !plan.staging.uses_device()))) {
      work->start(group_, plan.calls, std::move(plan.staging), is_message ? nullptr : futures_);
    } else {
      work->run(group_, plan.calls, plan.staging);
    }
  } catch (...) {
    rethrow_typed();
  }
  return work;
}

Handle Backend::barrier(const c10d::BarrierOptions& options) {
  Plan plan(*this, options.timeout, options.asyncOp);
  plan.calls.push_back(detail::barrier_call(plan.options));
  if (barrier_device_ && !Devices::instance().is_capturing()) {
    const c10::Stream stream = current_stream(c10::Device(*barrier_device_));
    if (options.asyncOp) {
      const auto earlier = std::make_shared<c10::Event>(*barrier_device_);
      earlier->record(stream);
      plan.calls.back().prepare = [earlier] { earlier->synchronize(); };
    } else {
      await_stream(stream);
    }
  }
  return execute(plan, OpType::BARRIER, "instep:barrier", {}, {});
}

/// Programs and PyTorch's tests match these phrases of Gloo's.
void Backend::monitoredBarrier(const c10d::BarrierOptions& options, bool names_all) {
  // torch puts its own default in the place of a timeout that is left out.
  const bool is_default = options.timeout == kBackendDefaultTimeout;
  const Plan plan(*this,
                  is_default ? std::min(options.timeout, timeout_.load(std::memory_order_relaxed))
                             : options.timeout,
                  false);
  const auto reworded = [&](const Error& error) {
    std::vector<int> late = error.ranks();
    if (!names_all && late.size() > 1) late.resize(1);
    std::string text = c10::str(late.size() > 1 || names_all ? "Ranks " : "Rank ",
                                c10::Join(", ", late), " failed to pass monitoredBarrier");
    if (rank_ != 0 && std::ranges::count(error.ranks(), rank_) == 0) {
      text = c10::str("Rank ", rank_,
                      " successfully reached monitoredBarrier, but received errors "
                      "while waiting for send/recv from rank 0. ",
                      text);
    } else if (plan.options.timeout == Timeout::zero()) {
      text = c10::str("Rank ", rank_, " timed out in monitoredBarrier. ", text);
    }
    return text + ": " + error.what();
  };
  try {
    try {
      detail::Call call = detail::barrier_call(plan.options.with_label("monitored_barrier()"));
      call.sequence = detail::Sequence::backend;
      detail::Access::run(group_, call);
    } catch (const TimeoutError& error) {
      throw TimeoutError(reworded(error), error.ranks());
    } catch (const PeerLostError& error) {
      throw PeerLostError(reworded(error), error.ranks());
    }
  } catch (...) {
    rethrow_typed();
  }
}

Handle Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  Plan plan(*this, options.timeout, options.asyncOp);
  const at::Tensor& tensor = only(tensors, "tensors");
  const Buffer data = options.rootRank == rank_ ? plan.staging.unchanged(tensor, "tensor")
                                                : plan.staging.output(tensor, "tensor");
  plan.calls.push_back(detail::broadcast_call(data, root_of(options.rootRank), plan.options));
  return execute(plan, OpType::BROADCAST, "instep:broadcast", tensors, tensors);
}

Handle Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  Plan plan(*this, options.timeout, options.asyncOp);
  const at::Tensor& tensor = only(tensors, "tensors");
  const Op op = plan.reduction(options.reduceOp, tensor);
  const Buffer data = options.rootRank == rank_ ? plan.staging.in_place(tensor, "tensor")
                                                : plan.staging.unchanged(tensor, "tensor");
  plan.calls.push_back(detail::reduce_call(data, op, root_of(options.rootRank), plan.options));
  return execute(plan, OpType::REDUCE, "instep:reduce", tensors, tensors);
}

Handle Backend::all_reduce_each(Tensors& tensors, const c10d::AllreduceOptions& options,
                                OpType type) {
  Plan plan(*this, options.timeout, options.asyncOp);
  plan.staging.keep_apart(tensors, tensors);
  for (const at::Tensor& tensor : tensors) {
    const Op op = plan.reduction(options.reduceOp, tensor);
    plan.calls.push_back(
        detail::all_reduce_call(plan.staging.in_place(tensor, "tensor"), op, plan.options));
  }
  return execute(plan, type, "instep:all_reduce", tensors, tensors);
}

Handle Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  if (only(tensors, "tensors").is_sparse()) return allreduce_sparse(tensors, options);
  return all_reduce_each(tensors, options, OpType::ALLREDUCE);
}

Handle Backend::allreduce_coalesced(Tensors& tensors,
                                    const c10d::AllreduceCoalescedOptions& options) {
  return all_reduce_each(tensors, options, OpType::ALLREDUCE_COALESCED);
}

/// Always on this thread, since the sizes of its later steps depend on its first.
Handle Backend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) {
  const Plan plan(*this, options.timeout, false);
  auto work = c10::make_intrusive<TorchWork>(rank_, OpType::_ALLREDUCE_SPARSE,
                                             "instep:sparse_all_reduce", tensors, tensors);
  try {
    all_reduce_sparse(group_, only(tensors, "tensors"), op_of(options.reduceOp), plan.options);
  } catch (...) {
    rethrow_typed();
  }
  work->complete(nullptr);
  return work;
}

Handle Backend::gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options) {
  Plan plan(*this, options.timeout, options.asyncOp);
  const ConstBuffer input = plan.staging.input(only(inputs, "inputs"), "tensor");
  Blocks blocks;
  if (options.rootRank == rank_)
    blocks = plan.staging.outputs(only(outputs, "outputs"), "gather_list");
  plan.calls.push_back(detail::gather_call(input, blocks, root_of(options.rootRank), plan.options));
  return execute(plan, OpType::GATHER, "instep:gather", inputs, flattened(outputs));
}

#if INSTEP_TORCH_HAS_GATHER_INTO_TENSOR
Handle Backend::gather_into_tensor(at::Tensor& output, at::Tensor& input,
                                   const c10d::GatherOptions& options) {
  Plan plan(*this, options.timeout, options.asyncOp);
  const Buffer whole = options.rootRank == rank_ ? plan.staging.output(output, "output") : Buffer();
  plan.calls.push_back(detail::gather_call(plan.staging.input(input, "input"), whole,
                                           root_of(options.rootRank), plan.options));
  return execute(plan, OpType::GATHER, "instep:gather", {input}, {output});
}
#endif

Handle Backend::allgather(TensorLists& outputs, Tensors& inputs,
                          const c10d::AllgatherOptions& options) {
  Plan plan(*this, options.timeout, options.asyncOp);
  plan.calls.push_back(detail::all_gather_call(
      plan.staging.input(only(inputs, "inputs"), "tensor"),
      plan.staging.outputs(only(outputs, "outputs"), "tensor_list"), plan.options));
  return execute(plan, OpType::ALLGATHER, "instep:all_gather", inputs, outputs.front());
}

Handle Backend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                const c10d::AllgatherOptions& options) {
  Tensors outputs{output};
  Tensors inputs{input};
  return allgather_into_tensor_coalesced(outputs, inputs, options);
}

Handle Backend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                const c10d::AllgatherOptions& options) {
  check_pairs(outputs, inputs);
  Plan plan(*this, options.timeout, options.asyncOp);
  plan.staging.keep_apart(inputs, outputs);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    plan.calls.push_back(detail::all_gather_call(plan.staging.input(inputs[i], "input"),
                                                 plan.staging.output(outputs[i], "output"),
                                                 plan.options));
  }
  return execute(plan, OpType::_ALLGATHER_BASE, "instep:all_gather", inputs, outputs);
}

/// `outputs` has a list for each rank, with a tensor for each input.
Handle Backend::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                    const c10d::AllgatherOptions& options) {
  Plan plan(*this, options.timeout, options.asyncOp);
  if (inputs.size() > 1) plan.staging.copy_outputs();  // They may be a later call's input.
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    Tensors by_rank;
    for (const Tensors& list : outputs) {
      check_pairs(list, inputs);
      by_rank.push_back(list[i]);
    }
    plan.calls.push_back(detail::all_gather_call(
        plan.staging.input(inputs[i], "input_tensor_list"),
        plan.staging.outputs(by_rank, "output_tensor_lists"), plan.options));
  }
  return execute(plan, OpType::ALLGATHER_COALESCED, "instep:all_gather", inputs,
                 flattened(outputs));
}

Handle Backend::scatter(Tensors& outputs, TensorLists& inputs,
                        const c10d::ScatterOptions& options) {
  Plan plan(*this, options.timeout, options.asyncOp);
  ConstBlocks blocks;
  if (options.rootRank == rank_)
    blocks = plan.staging.inputs(only(inputs, "inputs"), "scatter_list");
  plan.calls.push_back(detail::scatter_call(blocks,
                                            plan.staging.output(only(outputs, "outputs"), "tensor"),
                                            root_of(options.rootRank), plan.options));
  return execute(plan, OpType::SCATTER, "instep:scatter", flattened(inputs), outputs);
}

Handle Backend::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                               const c10d::ReduceScatterOptions& options) {
  Plan plan(*this, options.timeout, options.asyncOp);
  const Op op = plan.reduction(options.reduceOp, only(outputs, "outputs"));
  plan.calls.push_back(detail::reduce_scatter_call(
      plan.staging.inputs(only(inputs, "inputs"), "input_list"),
      plan.staging.output(only(outputs, "outputs"), "output"), op, plan.options));
  return execute(plan, OpType::REDUCE_SCATTER, "instep:reduce_scatter", inputs.front(), outputs);
}

Handle Backend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                     const c10d::ReduceScatterOptions& options) {
  Tensors outputs{output};
  Tensors inputs{input};
  return reduce_scatter_tensor_coalesced(outputs, inputs, options);
}

Handle Backend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                const c10d::ReduceScatterOptions& options) {
  check_pairs(outputs, inputs);
  Plan plan(*this, options.timeout, options.asyncOp);
  plan.staging.keep_apart(inputs, outputs);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Op op = plan.reduction(options.reduceOp, inputs[i]);
    plan.calls.push_back(detail::reduce_scatter_call(plan.staging.input(inputs[i], "input"),
                                                     plan.staging.output(outputs[i], "output"), op,
                                                     plan.options));
  }
  return execute(plan, OpType::_REDUCE_SCATTER_BASE, "instep:reduce_scatter", inputs, outputs);
}

Handle Backend::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) {
  Plan plan(*this, options.timeout, options.asyncOp);
  plan.calls.push_back(detail::all_to_all_call(plan.staging.inputs(inputs, "input_tensor_list"),
                                               plan.staging.outputs(outputs, "output_tensor_list"),
                                               plan.options));
  return execute(plan, OpType::ALLTOALL, "instep:all_to_all", inputs, outputs);
}

Handle Backend::alltoall_base(at::Tensor& output, at::Tensor& input,
                              std::vector<std::int64_t>& output_splits,
                              std::vector<std::int64_t>& input_splits,
                              const c10d::AllToAllOptions& options) {
  Plan plan(*this, options.timeout, options.asyncOp);
  plan.calls.push_back(detail::all_to_all_call(
      split_rows(plan.staging.input(input, "input"), input_splits, size_, "input_split_sizes"),
      split_rows(plan.staging.output(output, "output"), output_splits, size_, "output_split_sizes"),
      plan.options));
  return execute(plan, OpType::ALLTOALL_BASE, "instep:all_to_all", {input}, {output});
}

Handle Backend::send(Tensors& tensors, int destination, int tag) {
  Plan plan(*this, c10d::kUnsetTimeout, true);
  plan.calls.push_back(detail::send_call(plan.staging.input(only(tensors, "tensors"), "tensor"),
                                         destination, tag, plan.options));
  return execute(plan, OpType::SEND, "instep:send", tensors, tensors);
}

Handle Backend::receive(Tensors& tensors, int source, int tag, OpType type, const char* title) {
  Plan plan(*this, c10d::kUnsetTimeout, true);
  const at::Tensor& tensor = only(tensors, "tensors");
  TORCH_CHECK_VALUE(tensor.is_cpu(), "tensor must be on the CPU to be received");
  plan.calls.push_back(
      detail::receive_call(plan.staging.output(tensor, "tensor"), source, tag, plan.options));
  plan.calls.back().destination = {
      static_cast<const std::byte*>(tensor.const_data_ptr()),
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize())};
  return execute(plan, type, title, tensors, tensors);
}

Handle Backend::recv(Tensors& tensors, int source, int tag) {
  TORCH_CHECK_VALUE(source >= 0, "src ", source, " is not a rank");
  return receive(tensors, source, tag, OpType::RECV, "instep:recv");
}

Handle Backend::recvAnysource(Tensors& tensors, int tag) {
  return receive(tensors, any_source, tag, OpType::RECVANYSOURCE, "instep:recvAnySource");
}

}  // namespace instep::adapter
