// Presents tensors of any layout and device to the core as contiguous memory.
#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>
#include <utility>
#include <vector>

#include "instep/buffer.hpp"

namespace instep::adapter {

/// Holds one call's tensors, and the copies of those that the core cannot use as they are.
/// `name` is the argument's, for errors.
class Staging {
 public:
  ConstBuffer input(const at::Tensor& tensor, std::string_view name);
  Buffer output(const at::Tensor& tensor, std::string_view name);
  Buffer in_place(const at::Tensor& tensor, std::string_view name);

  ConstBlocks inputs(const std::vector<at::Tensor>& tensors, std::string_view name);
  Blocks outputs(const std::vector<at::Tensor>& tensors, std::string_view name);

  /// A device's streams belong to the calling thread, so such a call must run there.
  [[nodiscard]] bool uses_device() const { return uses_device_; }

  void write_back() const;

 private:
  enum class Use : std::uint8_t { read, write, both };

  Buffer stage(const at::Tensor& tensor, std::string_view name, Use use);

  c10::SmallVector<at::Tensor, 2> held_;
  std::vector<std::pair<at::Tensor, at::Tensor>> copies_;  // The user's tensor and its stand-in.
  bool uses_device_ = false;
};

}  // namespace instep::adapter
