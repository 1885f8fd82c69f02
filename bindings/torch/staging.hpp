// Presents tensors of any layout and device to the core as contiguous memory.
#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>
#include <utility>
#include <vector>

#include "instep/buffer.hpp"

namespace instep::adapter {

/// DType::bytes for a type without a name in the core.
DType dtype_of(at::ScalarType type);

inline bool is_narrow_integer(const at::Tensor& tensor) {
  return at::isIntegralType(tensor.scalar_type(), false) && tensor.itemsize() < 8;
}

/// Holds one call's tensors, and the copies of those that the core cannot use as they are.
/// `name` is the argument's, for errors.
class Staging {
 public:
  ConstBuffer input(const at::Tensor& tensor, std::string_view name);
  Buffer output(const at::Tensor& tensor, std::string_view name);
  Buffer in_place(const at::Tensor& tensor, std::string_view name);

  /// An input of a call that takes one buffer for both directions, and will not write this one.
  Buffer unchanged(const at::Tensor& tensor, std::string_view name);
  ConstBlocks inputs(const std::vector<at::Tensor>& tensors, std::string_view name);
  Blocks outputs(const std::vector<at::Tensor>& tensors, std::string_view name);

  /// For pairs that are a call each. If one call would write what another uses, all results wait in
  /// copies until the last has ended. The core sees to any overlap within a call.
  void keep_apart(const std::vector<at::Tensor>& inputs, const std::vector<at::Tensor>& outputs);
  /// Both apply to the tensors that are staged afterwards. The second makes narrow integers int64.
  void copy_outputs() { copies_outputs_ = true; }
  void widen_integers() { widens_ = true; }

  /// A device's streams belong to the calling thread, so such a call must run there.
  [[nodiscard]] bool uses_device() const { return uses_device_; }

  /// Inputs on the CPU are copied only when their call is due: an earlier one may yet change them.
  [[nodiscard]] bool must_read() const { return !reads_.empty(); }
  void read() const;
  void write_back() const;

 private:
  enum class Use : std::uint8_t { read, write, both };

  Buffer stage(const at::Tensor& tensor, std::string_view name, Use use);

  c10::SmallVector<at::Tensor, 2> held_;
  // Each pair is the user's tensor and its copy.
  std::vector<std::pair<at::Tensor, at::Tensor>> reads_;
  std::vector<std::pair<at::Tensor, at::Tensor>> writes_;
  bool copies_outputs_ = false;
  bool widens_ = false;
  bool uses_device_ = false;
};

}  // namespace instep::adapter
