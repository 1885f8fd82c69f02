#include "copies.hpp"

#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include "trackers.hpp"

namespace instep::adapter {
namespace {

// NOLINTBEGIN(misc-no-recursion): an argument is a tensor, a list of them or a list of such lists.
bool has_tensor(const c10::IValue& value, detail::FunctionRef<bool(const at::Tensor&)> test) {
  if (value.isTensor()) return value.toTensor().layout() == at::kStrided && test(value.toTensor());
  if (!value.isList()) return false;
  for (const c10::IValue& each : value.toListRef()) {  // NOLINT(readability-use-anyofallof)
    if (has_tensor(each, test)) return true;
  }
  return false;
}

c10::IValue with_tensors(const c10::IValue& value,
                         detail::FunctionRef<at::Tensor(const at::Tensor&)> replace) {
  if (value.isTensor()) return replace(value.toTensor());
  if (!value.isList()) return value;
  const c10::impl::GenericList list = value.toList().copy();
  for (std::size_t at = 0; at < list.size(); ++at)
    list.set(at, with_tensors(list.get(at), replace));
  return list;
}
// NOLINTEND(misc-no-recursion)

}  // namespace

std::shared_ptr<Copies> Copies::make(std::span<c10::IValue> arguments, const detail::Summary& call,
                                     int rank) {
  using enum detail::Operation;
  const bool only_sends =
      call.operation == send || (call.operation == broadcast && call.root == rank);
  std::shared_ptr<Copies> made;
  for (const std::size_t place : {1, 0}) {
    const auto is_unfit = [&](const at::Tensor& tensor) {
      if (!tensor.is_contiguous()) return true;
      // An all-to-all would write over blocks that it has yet to send.
      return place == 1 && call.operation == all_to_all &&
             has_tensor(arguments[0],
                        [&](const at::Tensor& output) { return output.is_alias_of(tensor); });
    };
    if (!has_tensor(arguments[place], is_unfit)) continue;
    if (!made) made = std::make_shared<Copies>();
    arguments[place] = with_tensors(arguments[place], [&](const at::Tensor& tensor) {
      if (!has_tensor(tensor, is_unfit)) return tensor;
      const bool is_output = place == 0 && !only_sends;
      TORCH_CHECK_VALUE(!is_output || at::has_internal_overlap(tensor) != at::MemOverlap::Yes,
                        "an expanded tensor cannot take a result; pass a contiguous one");
      const at::AutoDispatchBelowADInplaceOrView plain;
      made->copies_.push_back({tensor, tensor.clone(at::MemoryFormat::Contiguous), is_output});
      return made->copies_.back().copy;
    });
  }
  return made;
}

void Copies::write_back() {
  std::call_once(written_, [&] {
    const at::AutoDispatchBelowADInplaceOrView plain;
    for (const auto& [original, copy, is_output] : copies_) {
      if (!is_output) continue;
      original.copy_(copy);
      // Gloo's own wait orders a stream only behind Gloo's own copies.
      if (!original.is_cpu()) current_stream(original.device()).synchronize();
    }
  });
}

c10::IValue Copies::restored(const c10::IValue& value) const {
  return with_tensors(value, [&](const at::Tensor& tensor) {
    const auto found =
        std::ranges::find_if(copies_, [&](const Copy& each) { return each.copy.is_same(tensor); });
    return found == copies_.end() ? tensor : found->original;
  });
}

}  // namespace instep::adapter
