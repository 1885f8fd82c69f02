// Gloo takes a tensor's memory for contiguous, so it gets copies of those whose memory is not.
#pragma once

#include <ATen/core/ivalue.h>

#include <span>

#include "instep/detail/guard.hpp"

namespace instep::adapter {

class Copies {
 public:
  /// Puts copies into an operator's first two arguments, which hold its tensors. Null if none is
  /// needed. Throws for an output whose elements share memory.
  static std::shared_ptr<Copies> make(std::span<c10::IValue> arguments, const detail::Summary& call,
                                      int rank);

  /// Once the call has finished. Only the first time counts.
  void write_back();
  /// `value`, with the caller's tensors in the place of their copies.
  [[nodiscard]] c10::IValue restored(const c10::IValue& value) const;

 private:
  struct Copy {
    at::Tensor original;
    at::Tensor copy;
    bool is_output;
  };

  std::vector<Copy> copies_;
  std::once_flag written_;
};

}  // namespace instep::adapter
