#include "kernels/kernels.hpp"

#include <stdexcept>
#include <string>

namespace instep::kernels {

// Each is loops.cpp, compiled for one instruction set.
extern const Kernels portable;
extern const Kernels avx2;
extern const Kernels avx512;

bool is_defined(Op op, DType dtype) {
  const bool whole = dtype >= DType::boolean && dtype <= DType::uint64;
  const bool real = dtype >= DType::float16 && dtype <= DType::float64;
  const bool complex = dtype == DType::complex64 || dtype == DType::complex128;
  switch (op) {
    case Op::sum:
    case Op::product:
      return whole || real || complex;
    case Op::average:
      // The sum of narrower integers would wrap too easily.
      return real || complex || dtype == DType::int64 || dtype == DType::uint64;
    case Op::min:
    case Op::max:
      return whole || real;
    default:
      return whole;
  }
}

std::vector<const Kernels*> available() {
  std::vector<const Kernels*> found;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    found.push_back(&avx512);
  }
  if (__builtin_cpu_supports("avx2")) found.push_back(&avx2);  // Every such CPU has F16C too.
#endif
  found.push_back(&portable);
  return found;
}

const Kernels& select(std::string_view name) {
  std::string names;
  for (const Kernels* kernels : available()) {
    if (name.empty() || name == kernels->name) return *kernels;
    names += std::string(names.empty() ? "" : ", ") + kernels->name;
  }
  throw std::invalid_argument("INSTEP_KERNELS is \"" + std::string(name) +
                              "\", but this CPU can run only: " + names);
}

}  // namespace instep::kernels
