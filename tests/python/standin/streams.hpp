// The stand-in's streams: threads that run what they are given, in order, behind the caller's back.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

#include <functional>
#include <memory>
#include <shared_mutex>
#include <span>

namespace standin {

inline constexpr auto device_type = c10::DeviceType::PrivateUse1;

using Task = std::function<void()>;

/// While a graph is being captured, the task goes into that instead.
void enqueue(const c10::Stream& stream, Task task);
bool is_capturing();

/// A question about an event needs it alone.
std::shared_mutex& driver_lock();

/// A contiguous tensor's bytes, which last as long as this does, without the tensor itself.
struct Memory {
  std::shared_ptr<void> block;
  std::span<std::byte> bytes;
  at::ScalarType dtype = at::kByte;

  static Memory of(const at::Tensor& tensor);
  [[nodiscard]] Memory scratch() const;
  [[nodiscard]] Memory part(std::size_t first, std::size_t size) const {
    return {block, bytes.subspan(first, size), dtype};
  }
  [[nodiscard]] at::Tensor on_cpu() const;
};

}  // namespace standin
