// Reads what the guard compares from the arguments of c10d's operators.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <span>

#include "instep/detail/guard.hpp"

namespace instep::adapter {

/// Where an operator keeps its tensors, by the place of the argument.
struct Operator {
  enum class Form : std::uint8_t { plain, coalesced, from_any, monitored };

  const char* name;
  detail::Operation operation;
  std::size_t own;  ///< The tensor that every rank has, or a list of them.
  Form form = Form::plain;
  std::optional<std::size_t> sends = std::nullopt;  ///< Blocks that may differ by rank.
  std::optional<std::size_t> expects = std::nullopt;
};

/// Unlike IValue::toCustomClass, it compares no types, which the dispatcher has done.
template <class Object>
Object& object_in(const c10::IValue& argument) {
  return *c10::static_intrusive_pointer_cast<Object>(argument.toObjectRef().getSlot(0).toCapsule());
}

/// Those of every supported release of torch.
std::span<const Operator> c10d_operators();

/// Finds the other arguments by their names, which outlast their places.
class Signature {
 public:
  using Arguments = c10::ArrayRef<c10::IValue>;

  Signature(const Operator& op, const c10::FunctionSchema& schema);

  [[nodiscard]] Arguments arguments_on(const torch::jit::Stack& stack) const {
    return torch::jit::last(stack, size_);
  }
  [[nodiscard]] std::span<c10::IValue> slots_on(torch::jit::Stack& stack) const {
    return std::span(stack).last(size_);
  }
  [[nodiscard]] const c10::IValue& group(Arguments arguments) const { return arguments[group_]; }
  /// Null if the list that should hold it is empty. It lasts until the arguments change.
  [[nodiscard]] const at::Tensor* own_tensor(Arguments arguments) const;
  /// Whether the caller has asked to wait for the call, or to have its stream do so.
  [[nodiscard]] bool is_synchronous(Arguments arguments) const;
  [[nodiscard]] bool is_barrier() const { return op_.operation == detail::Operation::barrier; }
  [[nodiscard]] bool is_monitored() const { return op_.form == Operator::Form::monitored; }
  [[nodiscard]] bool is_message() const { return tag_.has_value(); }
  [[nodiscard]] std::optional<Timeout> timeout(Arguments arguments) const;

  /// Empty for arguments that no backend takes, which it is left to refuse.
  [[nodiscard]] std::optional<detail::GuardedCall> call(Arguments arguments, const at::Tensor& own,
                                                        int ranks) const;

 private:
  using Place = std::optional<std::size_t>;

  Operator op_;
  std::size_t size_;
  std::size_t group_;
  Place reduction_;
  Place root_;
  Place tag_;
  Place async_;
  Place timeout_;
  Place input_splits_;
  Place output_splits_;
};

}  // namespace instep::adapter
