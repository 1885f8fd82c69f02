// Local arithmetic. Every instruction set gives the same bits.
#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include "instep/types.hpp"

namespace instep::kernels {

struct Reduction {
  std::byte* output;               ///< May be one of the inputs, but not overlap one otherwise.
  const std::byte* const* inputs;  ///< Combined in this order; 16-bit floats in float32.
  int input_count;
  std::size_t count;
  DType dtype;
  Op op;
  int divisor;                         ///< What Op::average divides the sum by.
  std::byte* const* copies = nullptr;  ///< Further outputs, on the same terms.
  int copy_count = 0;
};

struct Kernels {
  const char* name;
  void (*reduce)(const Reduction&);
  /// Between float16 or bfloat16 and float32. Narrowing rounds to the nearest, ties to even.
  void (*widen)(float* output, const std::byte* input, std::size_t count, DType dtype);
  void (*narrow)(std::byte* output, const float* input, std::size_t count, DType dtype);
  /// For an output too large for the cache: it is written without first being read.
  void (*copy_past_cache)(std::byte* output, const std::byte* input, std::size_t bytes);
  /// Empties `lane` into `output` and fills it from `input`, in one sweep.
  void (*refill)(std::byte* lane, std::byte* output, const std::byte* input, std::size_t bytes);
};

bool is_defined(Op op, DType dtype);

/// What this CPU can run, fastest first.
std::vector<const Kernels*> available();

/// The fastest for an empty name. Throws std::invalid_argument for one that is not available.
const Kernels& select(std::string_view name);

}  // namespace instep::kernels
