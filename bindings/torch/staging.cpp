#include "staging.hpp"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>

#include "instep/detail/overlap.hpp"

namespace instep::adapter {

DType dtype_of(at::ScalarType type) {
  switch (type) {
      // clang-format off
    case at::kBool: return DType::boolean;
    case at::kChar: return DType::int8;
    case at::kShort: return DType::int16;
    case at::kInt: return DType::int32;
    case at::kLong: return DType::int64;
    case at::kByte: return DType::uint8;
    case at::kUInt16: return DType::uint16;
    case at::kUInt32: return DType::uint32;
    case at::kUInt64: return DType::uint64;
    case at::kHalf: return DType::float16;
    case at::kBFloat16: return DType::bfloat16;
    case at::kFloat: return DType::float32;
    case at::kDouble: return DType::float64;
    case at::kComplexFloat: return DType::complex64;
    case at::kComplexDouble: return DType::complex128;
    case at::kFloat8_e4m3fn: return DType::float8_e4m3fn;
    case at::kFloat8_e4m3fnuz: return DType::float8_e4m3fnuz;
    case at::kFloat8_e5m2: return DType::float8_e5m2;
    case at::kFloat8_e5m2fnuz: return DType::float8_e5m2fnuz;
    default: return DType::bytes;
      // clang-format on
  }
}

namespace {

bool is_dense(const at::Tensor& tensor) {
  return tensor.defined() && tensor.layout() == at::kStrided && !tensor.is_nested() &&
         !tensor.is_quantized() && !tensor.is_meta();
}

/// Whether the core can use its memory as it is.
bool is_plain(const at::Tensor& tensor) {
  return is_dense(tensor) && tensor.is_cpu() && tensor.is_contiguous() && !tensor.is_conj() &&
         !tensor.is_neg();
}

/// An expanded tensor has one element for many positions, and can hold only results that agree.
void copy_into(const at::Tensor& target, const at::Tensor& results) {
  at::Tensor distinct = target;
  at::Tensor kept = results;
  for (std::int64_t dimension = 0; dimension < target.dim(); ++dimension) {
    if (target.stride(dimension) != 0 || target.size(dimension) <= 1) continue;
    distinct = distinct.narrow(dimension, 0, 1);
    kept = kept.narrow(dimension, 0, 1);
  }
  if (!distinct.is_same(target) && results.numel() > 0) {
    const at::Tensor implied = kept.expand_as(results).contiguous();
    TORCH_CHECK_VALUE(std::memcmp(implied.data_ptr(), results.data_ptr(), results.nbytes()) == 0,
                      "the output tensor is expanded, but the result differs along the expanded "
                      "dimension; pass tensor.contiguous()");
  }
  distinct.copy_(kept);
}

}  // namespace

Buffer Staging::stage(const at::Tensor& tensor, std::string_view name, Use use) {
  TORCH_CHECK_VALUE(is_dense(tensor), name, " must be a dense tensor with data");
  at::Tensor plain = tensor;
  const bool widens = widens_ && is_narrow_integer(tensor);
  if (widens || (copies_outputs_ && use != Use::read) || !is_plain(tensor)) {
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    plain = at::empty(tensor.sizes(), at::TensorOptions(widens ? at::kLong : tensor.scalar_type()));
    if (use != Use::write && tensor.is_cpu()) reads_.emplace_back(tensor, plain);
    if (use != Use::write && !tensor.is_cpu()) plain.copy_(tensor);
    if (use != Use::read) writes_.emplace_back(tensor, plain);
    uses_device_ = uses_device_ || !tensor.is_cpu();
  }
  // FSDP frees a tensor's storage and keeps its shape.
  TORCH_CHECK_VALUE(plain.numel() == 0 || plain.storage().nbytes() >= plain.nbytes(), name,
                    " has no storage for its elements");
  const DType dtype = dtype_of(plain.scalar_type());
  const Buffer buffer(plain.data_ptr(), plain.nbytes() / size_of(dtype), dtype,
                      {plain.sizes().data(), plain.sizes().size()});
  held_.push_back(std::move(plain));
  return buffer;
}

ConstBuffer Staging::input(const at::Tensor& tensor, std::string_view name) {
  return stage(tensor, name, Use::read);
}

Buffer Staging::output(const at::Tensor& tensor, std::string_view name) {
  return stage(tensor, name, Use::write);
}

Buffer Staging::in_place(const at::Tensor& tensor, std::string_view name) {
  return stage(tensor, name, Use::both);
}

Buffer Staging::unchanged(const at::Tensor& tensor, std::string_view name) {
  return stage(tensor, name, Use::read);
}

ConstBlocks Staging::inputs(const std::vector<at::Tensor>& tensors, std::string_view name) {
  TORCH_CHECK_VALUE(!tensors.empty(), name, " is empty");
  std::vector<ConstBuffer> blocks;
  blocks.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) blocks.push_back(input(tensor, name));
  return blocks;
}

Blocks Staging::outputs(const std::vector<at::Tensor>& tensors, std::string_view name) {
  TORCH_CHECK_VALUE(!tensors.empty(), name, " is empty");
  // Copies are written back last, yet of outputs that overlap the later one must win.
  if (!std::ranges::all_of(tensors, is_plain)) copy_outputs();
  std::vector<Buffer> blocks;
  blocks.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) blocks.push_back(output(tensor, name));
  return blocks;
}

void Staging::keep_apart(const std::vector<at::Tensor>& inputs,
                         const std::vector<at::Tensor>& outputs) {
  if (outputs.size() < 2) return;
  if (!std::ranges::all_of(outputs, is_plain)) return copy_outputs();  // As in outputs().
  std::vector<detail::Footprint> all;
  for (std::size_t call = 0; call < outputs.size(); ++call) {
    all.emplace_back(outputs[call].const_data_ptr(), outputs[call].nbytes(), true, call);
    if (!is_plain(inputs[call])) continue;  // It is copied before the first call.
    all.emplace_back(inputs[call].const_data_ptr(), inputs[call].nbytes(), false, call);
  }
  if (detail::has_conflict(all)) copy_outputs();
}

// Either may run on a thread without the caller's inference and grad modes; below autograd none
// apply.
void Staging::read() const {
  if (reads_.empty()) return;
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  for (const auto& [source, copy] : reads_) copy.copy_(source);
}

void Staging::write_back() const {
  if (writes_.empty()) return;
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  for (const auto& [target, results] : writes_) copy_into(target, results);
}

}  // namespace instep::adapter
