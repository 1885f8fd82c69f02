// The loops, compiled once for each instruction set under the name INSTEP_ISA.
//
// Nothing here calls an inline function of another header: the linker keeps one copy of each, and
// might keep the AVX-512 one for everybody.
#include <cstdint>
#include <cstring>

#ifdef __F16C__
#include <immintrin.h>
#endif

#include "kernels/kernels.hpp"

// An output may be the same memory as an input, element for element, which is safe to vectorise.
#ifdef __clang__
#define INSTEP_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INSTEP_INDEPENDENT _Pragma("GCC ivdep")
#endif

namespace instep::kernels {
namespace {

using std::size_t;
using std::uint16_t;
using std::uint32_t;

constexpr size_t tile_bytes = 4096;  // Partial results stay in the first-level cache.

uint32_t bits_of(float value) { return __builtin_bit_cast(uint32_t, value); }
float float_of(uint32_t bits) { return __builtin_bit_cast(float, bits); }

float from_half(uint16_t half) {
  const uint32_t sign = (half & 0x8000U) << 16U;
  const uint32_t magnitude = half & 0x7FFFU;
  const uint32_t normal = (magnitude << 13U) + (112U << 23U);  // The biases differ by 112.
  const uint32_t subnormal = bits_of(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
  const uint32_t special = (magnitude << 13U) | (magnitude > 0x7C00U ? 0x7FC00000U : 0x7F800000U);
  const uint32_t finite = magnitude < 0x400U ? subnormal : normal;
  return float_of(sign | (magnitude >= 0x7C00U ? special : finite));
}

uint16_t to_half(float value) {
  const uint32_t magnitude = bits_of(value) & 0x7FFFFFFFU;
  const uint32_t normal = (magnitude - (112U << 23U) + 0xFFFU + ((magnitude >> 13U) & 1U)) >> 13U;
  // Floats from 0.5 to 1 are 2^-24 apart, like subnormal halves, so this addition does the
  // rounding.
  const uint32_t subnormal = bits_of(float_of(magnitude) + 0.5F) - bits_of(0.5F);
  const uint32_t special =
      magnitude > 0x7F800000U ? 0x7E00U | ((magnitude >> 13U) & 0x3FFU) : 0x7C00U;
  const uint32_t finite = magnitude < bits_of(0x1p-14F) ? subnormal : normal;
  const uint32_t sign = (bits_of(value) >> 16U) & 0x8000U;
  return static_cast<uint16_t>(sign | (magnitude >= bits_of(0x1p16F) ? special : finite));
}

uint16_t to_bfloat(float value) {
  const uint32_t bits = bits_of(value);
  const uint32_t rounded = (bits + 0x7FFFU + ((bits >> 16U) & 1U)) >> 16U;
  return static_cast<uint16_t>((bits & 0x7FFFFFFFU) > 0x7F800000U ? 0x7FC0U : rounded);
}

void widen(float* output, const std::byte* input, size_t count, DType dtype) {
  const auto* narrow = reinterpret_cast<const uint16_t*>(input);
  size_t i = 0;
  if (dtype == DType::bfloat16) {
    for (; i < count; ++i) output[i] = float_of(static_cast<uint32_t>(narrow[i]) << 16U);
  }
#ifdef __F16C__
  for (; i + 8 <= count; i += 8) {
    const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(narrow + i));
    _mm256_storeu_ps(output + i, _mm256_cvtph_ps(halves));
  }
#endif
  for (; i < count; ++i) output[i] = from_half(narrow[i]);
}

void narrow(std::byte* output, const float* input, size_t count, DType dtype) {
  auto* narrowed = reinterpret_cast<uint16_t*>(output);
  size_t i = 0;
  if (dtype == DType::bfloat16) {
    for (; i < count; ++i) narrowed[i] = to_bfloat(input[i]);
  }
#ifdef __F16C__
  for (; i + 8 <= count; i += 8) {
    const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(input + i), _MM_FROUND_TO_NEAREST_INT);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(narrowed + i), halves);
  }
#endif
  for (; i < count; ++i) narrowed[i] = to_half(input[i]);
}

template <class T>
struct Complex {
  T real;
  T imaginary;
};

// `+ 0U` keeps narrow integers unsigned when they are promoted, so that overflow wraps.
constexpr auto add = []<class T>(T a, T b) { return static_cast<T>(a + b); };
constexpr auto add_wrapping = []<class T>(T a, T b) {
  return static_cast<T>(static_cast<std::uint64_t>(a) + static_cast<std::uint64_t>(b));
};
constexpr auto multiply = []<class T>(T a, T b) { return static_cast<T>(a * b); };
constexpr auto multiply_whole = []<class T>(T a, T b) { return static_cast<T>((a + 0U) * b); };
constexpr auto multiply_complex = []<class T>(T a, T b) {
  return T{(a.real * b.real) - (a.imaginary * b.imaginary),
           (a.real * b.imaginary) + (a.imaginary * b.real)};
};
// Only NaN differs from itself, and NaN wins, as in torch.minimum.
// NOLINTBEGIN(misc-redundant-expression)
constexpr auto smaller = []<class T>(T a, T b) { return a < b || a != a ? a : b; };
constexpr auto larger = []<class T>(T a, T b) { return a > b || a != a ? a : b; };
// NOLINTEND(misc-redundant-expression)
constexpr auto both = []<class T>(T a, T b) { return static_cast<T>(a & b); };
constexpr auto either = []<class T>(T a, T b) { return static_cast<T>(a | b); };
constexpr auto differ = []<class T>(T a, T b) { return static_cast<T>(a ^ b); };

template <class T, class Combine>
void combine_two(T* output, const T* left, const T* right, size_t count, Combine combine) {
  INSTEP_INDEPENDENT
  for (size_t i = 0; i < count; ++i) output[i] = combine(left[i], right[i]);
}

/// A line that another core has written is then read and written in one go. A copy afterwards takes
/// a fifth longer.
template <class T, class Combine>
void combine_into_two(T* output, T* copy, const T* left, const T* right, size_t count,
                      Combine combine) {
  INSTEP_INDEPENDENT
  for (size_t i = 0; i < count; ++i) output[i] = copy[i] = combine(left[i], right[i]);
}

template <class T>
void divide(T* values, size_t count, const Reduction& job) {
  if constexpr (std::is_floating_point_v<T> || std::is_same_v<T, std::int64_t> ||
                std::is_same_v<T, std::uint64_t>) {
    if (job.op != Op::average) return;
    const auto divisor = static_cast<T>(job.divisor);
    for (size_t i = 0; i < count; ++i) values[i] /= divisor;
  }
}

/// Done tile by tile, while the results are in the first-level cache.
void copy_results(const Reduction& job, size_t offset, size_t bytes, int first_copy = 0) {
  for (int i = first_copy; i < job.copy_count; ++i) {
    std::memcpy(job.copies[i] + offset, job.output + offset, bytes);
  }
}

template <class T, class Combine>
void fold(const Reduction& job, Combine combine) {
  constexpr size_t tile = tile_bytes / sizeof(T);
  alignas(64) T partial[tile];  // NOLINT(modernize-avoid-c-arrays): see the top of the file.
  const int last = job.input_count - 1;
  const bool fuses = last > 0 && job.copy_count > 0 && job.op != Op::average;
  for (size_t first = 0; first < job.count; first += tile) {
    const size_t count = job.count - first < tile ? job.count - first : tile;
    const auto input = [&](int i) { return reinterpret_cast<const T*>(job.inputs[i]) + first; };
    T* const output = reinterpret_cast<T*>(job.output) + first;
    const T* so_far = input(0);
    for (int i = 1; i <= last; ++i) {
      if (i == last && fuses) {
        T* const copy = reinterpret_cast<T*>(job.copies[0]) + first;
        combine_into_two(output, copy, so_far, input(i), count, combine);
      } else {
        combine_two(i == last ? output : partial, so_far, input(i), count, combine);
      }
      so_far = partial;
    }
    if (last == 0) std::memmove(output, so_far, count * sizeof(T));
    divide(output, count, job);
    copy_results(job, first * sizeof(T), count * sizeof(T), fuses ? 1 : 0);
  }
}

template <class Combine>
void fold_widened(const Reduction& job, Combine combine) {
  constexpr size_t tile = tile_bytes / sizeof(float);
  alignas(64) float partial[tile];  // NOLINT(modernize-avoid-c-arrays)
  alignas(64) float next[tile];     // NOLINT(modernize-avoid-c-arrays)
  for (size_t first = 0; first < job.count; first += tile) {
    const size_t count = job.count - first < tile ? job.count - first : tile;
    const size_t offset = first * sizeof(uint16_t);
    widen(partial, job.inputs[0] + offset, count, job.dtype);
    for (int i = 1; i < job.input_count; ++i) {
      widen(next, job.inputs[i] + offset, count, job.dtype);
      combine_two(partial, partial, next, count, combine);
    }
    divide(partial, count, job);
    narrow(job.output + offset, partial, count, job.dtype);
    copy_results(job, offset, count * sizeof(uint16_t));
  }
}

template <class Fold>
void reduce_real(Op op, Fold run) {
  if (op == Op::product) return run(multiply);
  if (op == Op::min) return run(smaller);
  if (op == Op::max) return run(larger);
  run(add);
}

/// Only order and division depend on the sign; the rest is the same on unsigned bits.
template <class T>
void reduce_whole(const Reduction& job) {
  using Bits = std::make_unsigned_t<T>;
  if (job.op == Op::min) return fold<T>(job, smaller);
  if (job.op == Op::max) return fold<T>(job, larger);
  if (job.op == Op::average) return fold<T>(job, add_wrapping);
  if (job.op == Op::product) return fold<Bits>(job, multiply_whole);
  if (job.op == Op::bit_and) return fold<Bits>(job, both);
  if (job.op == Op::bit_or) return fold<Bits>(job, either);
  if (job.op == Op::bit_xor) return fold<Bits>(job, differ);
  fold<Bits>(job, add);
}

void reduce_boolean(Reduction job) {
  if (job.op == Op::sum) job.op = Op::bit_or;
  reduce_whole<std::uint8_t>(job);
}

template <class T>
void reduce_complex(Reduction job) {
  if (job.op == Op::product) return fold<Complex<T>>(job, multiply_complex);
  job.count *= 2;
  fold<T>(job, add);
}

void reduce(const Reduction& job) {
  switch (job.dtype) {
    case DType::float32:
      return reduce_real(job.op, [&](auto combine) { fold<float>(job, combine); });
    case DType::float64:
      return reduce_real(job.op, [&](auto combine) { fold<double>(job, combine); });
    case DType::float16:
    case DType::bfloat16:
      return reduce_real(job.op, [&](auto combine) { fold_widened(job, combine); });
    case DType::complex64:
      return reduce_complex<float>(job);
    case DType::complex128:
      return reduce_complex<double>(job);
    case DType::boolean:
      return reduce_boolean(job);
    case DType::int8:
      return reduce_whole<std::int8_t>(job);
    case DType::int16:
      return reduce_whole<std::int16_t>(job);
    case DType::int32:
      return reduce_whole<std::int32_t>(job);
    case DType::int64:
      return reduce_whole<std::int64_t>(job);
    case DType::uint8:
      return reduce_whole<std::uint8_t>(job);
    case DType::uint16:
      return reduce_whole<std::uint16_t>(job);
    case DType::uint32:
      return reduce_whole<std::uint32_t>(job);
    case DType::uint64:
      return reduce_whole<std::uint64_t>(job);
    default:
      __builtin_trap();  // Callers ask is_defined() first.
  }
}

void copy_past_cache(std::byte* output, const std::byte* input, size_t bytes) {
  size_t done = 0;
#ifdef __AVX2__
  constexpr size_t line_bytes = 64;
  if (bytes >= line_bytes) {
    done = -reinterpret_cast<std::uintptr_t>(output) % line_bytes;
    std::memcpy(output, input, done);
  }
  for (; bytes >= line_bytes && done + sizeof(__m256i) <= bytes; done += sizeof(__m256i)) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(output + done),
                        _mm256_loadu_si256(reinterpret_cast<const __m256i*>(input + done)));
  }
  _mm_sfence();  // Such stores are not ordered by a later release.
#endif
  std::memcpy(output + done, input + done, bytes - done);
}

void refill(std::byte* lane, std::byte* output, const std::byte* input, size_t bytes) {
  constexpr size_t run = 64;  // A fixed size compiles to vector moves.
  size_t done = 0;
  for (; done + run <= bytes; done += run) {
    std::memcpy(output + done, lane + done, run);
    std::memcpy(lane + done, input + done, run);
  }
  std::memcpy(output + done, lane + done, bytes - done);
  std::memcpy(lane + done, input + done, bytes - done);
}

}  // namespace

extern const Kernels INSTEP_ISA;
const Kernels INSTEP_ISA{.name = INSTEP_ISA_NAME,
                         .reduce = reduce,
                         .widen = widen,
                         .narrow = narrow,
                         .copy_past_cache = copy_past_cache,
                         .refill = refill};

}  // namespace instep::kernels
