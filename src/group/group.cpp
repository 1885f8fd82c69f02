#include "instep/group.hpp"

#include "group/core.hpp"

namespace instep {

using namespace detail;  // NOLINT(google-build-using-namespace): for the *_call functions.

int Group::rank() const { return core_->me().rank; }
int Group::size() const { return core_->me().size; }

void Group::barrier(const CallOptions& options) { core_->run(barrier_call(options)); }

Work Group::barrier_async(const CallOptions& options) {
  return {core_, core_->start(barrier_call(options), nullptr)};
}

void Group::broadcast(Buffer data, int root, const CallOptions& options) {
  core_->run(broadcast_call(data, root, options));
}

Work Group::broadcast_async(Buffer data, int root, const CallOptions& options) {
  return {core_, core_->start(broadcast_call(data, root, options), nullptr)};
}

void Group::reduce(Buffer data, Op op, int root, const CallOptions& options) {
  core_->run(reduce_call(data, op, root, options));
}

Work Group::reduce_async(Buffer data, Op op, int root, const CallOptions& options) {
  return {core_, core_->start(reduce_call(data, op, root, options), nullptr)};
}

void Group::all_reduce(Buffer data, Op op, const CallOptions& options) {
  core_->run(all_reduce_call(data, op, options));
}

Work Group::all_reduce_async(Buffer data, Op op, const CallOptions& options) {
  return {core_, core_->start(all_reduce_call(data, op, options), nullptr)};
}

void Group::gather(ConstBuffer input, Blocks output, int root, const CallOptions& options) {
  core_->run(gather_call(input, std::move(output), root, options));
}

Work Group::gather_async(ConstBuffer input, Blocks output, int root, const CallOptions& options) {
  return {core_, core_->start(gather_call(input, std::move(output), root, options), nullptr)};
}

void Group::all_gather(ConstBuffer input, Blocks output, const CallOptions& options) {
  core_->run(all_gather_call(input, std::move(output), options));
}

Work Group::all_gather_async(ConstBuffer input, Blocks output, const CallOptions& options) {
  return {core_, core_->start(all_gather_call(input, std::move(output), options), nullptr)};
}

void Group::scatter(ConstBlocks input, Buffer output, int root, const CallOptions& options) {
  core_->run(scatter_call(std::move(input), output, root, options));
}

Work Group::scatter_async(ConstBlocks input, Buffer output, int root, const CallOptions& options) {
  return {core_, core_->start(scatter_call(std::move(input), output, root, options), nullptr)};
}

void Group::reduce_scatter(ConstBlocks input, Buffer output, Op op, const CallOptions& options) {
  core_->run(reduce_scatter_call(std::move(input), output, op, options));
}

Work Group::reduce_scatter_async(ConstBlocks input, Buffer output, Op op,
                                 const CallOptions& options) {
  return {core_, core_->start(reduce_scatter_call(std::move(input), output, op, options), nullptr)};
}

void Group::all_to_all(ConstBlocks input, Blocks output, const CallOptions& options) {
  core_->run(all_to_all_call(std::move(input), std::move(output), options));
}

Work Group::all_to_all_async(ConstBlocks input, Blocks output, const CallOptions& options) {
  return {core_,
          core_->start(all_to_all_call(std::move(input), std::move(output), options), nullptr)};
}

void Group::send(ConstBuffer data, int destination, std::int64_t tag, const CallOptions& options) {
  core_->run(send_call(data, destination, tag, options));
}

Work Group::send_async(ConstBuffer data, int destination, std::int64_t tag,
                       const CallOptions& options) {
  return {core_, core_->start(send_call(data, destination, tag, options), nullptr)};
}

int Group::receive(Buffer data, int source, std::int64_t tag, const CallOptions& options) {
  return core_->run(receive_call(data, source, tag, options));
}

Work Group::receive_async(Buffer data, int source, std::int64_t tag, const CallOptions& options) {
  return {core_, core_->start(receive_call(data, source, tag, options), nullptr)};
}

}  // namespace instep
