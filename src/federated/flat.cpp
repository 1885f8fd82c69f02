#include "federated/flat.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "instep/detail/access.hpp"
#include "kernels/kernels.hpp"

namespace instep::detail::flat {
namespace {

constexpr std::size_t tile = 512;  // A few of these stay in the first-level cache.
using Tile = std::array<double, tile>;
constexpr std::size_t batch_length = 128 * tile;  // One all-reduce; it stays in the second level.

const kernels::Kernels& half_kernels() {
  static const kernels::Kernels& fastest = kernels::select("");
  return fastest;
}

bool is_half(DType dtype) { return dtype == DType::float16 || dtype == DType::bfloat16; }

/// Calls `action` with a zero of the C++ type of `dtype`, which is real and not a 16-bit float.
template <class Action>
void with_type(DType dtype, Action action) {
  const auto among = [&](auto... zeros) {
    return ((dtype_of<decltype(zeros)>() == dtype && (action(zeros), true)) || ...);
  };
  if (!among(float{}, double{}, bool{}, std::int8_t{}, std::int16_t{}, std::int32_t{},
             std::int64_t{}, std::uint8_t{}, std::uint16_t{}, std::uint32_t{}, std::uint64_t{})) {
    throw std::invalid_argument("a tensor of " + std::string(name_of(dtype)) +
                                " cannot be averaged");
  }
}

Buffer as_real(const Buffer& tensor) {
  if (tensor.dtype == DType::complex64) return {tensor.data, 2 * tensor.count, DType::float32};
  if (tensor.dtype == DType::complex128) return {tensor.data, 2 * tensor.count, DType::float64};
  if (!is_half(tensor.dtype)) with_type(tensor.dtype, [](auto) {});
  return tensor;
}

template <class T>
T nearest(double value) {
  if constexpr (std::is_floating_point_v<T>) {
    return static_cast<T>(value);
  } else {
    using Limits = std::numeric_limits<T>;
    const double whole = std::nearbyint(value);
    if (whole >= static_cast<double>(Limits::max())) return Limits::max();
    return whole > static_cast<double>(Limits::min()) ? static_cast<T>(whole) : Limits::min();
  }
}

void widen(const Buffer& piece, double* values) {
  if (is_half(piece.dtype)) {
    std::array<float, tile> floats;
    half_kernels().widen(floats.data(), piece.data, piece.count, piece.dtype);
    std::copy_n(floats.data(), piece.count, values);
    return;
  }
  with_type(piece.dtype, [&]<class T>(T) {
    const auto* const first = reinterpret_cast<const T*>(piece.data);
    std::transform(first, first + piece.count, values, [](T x) { return static_cast<double>(x); });
  });
}

void narrow(const double* values, const Buffer& piece) {
  const auto convert = [&]<class T>(T* output) {
    std::transform(values, values + piece.count, output, [](double x) { return nearest<T>(x); });
  };
  if (is_half(piece.dtype)) {
    std::array<float, tile> floats;
    convert(floats.data());
    half_kernels().narrow(piece.data, floats.data(), piece.count, piece.dtype);
    return;
  }
  with_type(piece.dtype, [&]<class T>(T) { convert(reinterpret_cast<T*>(piece.data)); });
}

/// At most a tile of one tensor.
struct Piece : Buffer {
  std::size_t offset;  ///< In the vector.
  std::size_t tensor;
};

template <class Action>
void for_each_piece(Tensors tensors, Action action) {
  std::size_t offset = 0;
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const Buffer real = as_real(tensors[index]);
    for (std::size_t first = 0; first < real.count; first += tile) {
      action(Piece{real.slice(first, std::min(tile, real.count - first)), offset + first, index});
    }
    offset += real.count;
  }
}

void require_length(std::size_t actual, std::size_t expected) {
  if (actual != expected) {
    throw std::invalid_argument("a vector has " + std::to_string(actual) + " numbers, not " +
                                std::to_string(expected));
  }
}

/// Whether all are finite, with integer operations that the compiler can vectorise.
template <class Bits, class Real>
bool all_finite(const Real* values, std::size_t count) {
  constexpr auto exponent = std::bit_cast<Bits>(std::numeric_limits<Real>::infinity());
  constexpr auto one = std::bit_cast<Bits>(std::numeric_limits<Real>::min());
  Bits carries = 0;
  for (std::size_t i = 0; i < count; ++i)
    carries |= (std::bit_cast<Bits>(values[i]) & exponent) + one;
  return carries >> (std::numeric_limits<Bits>::digits - 1) == 0;
}

/// The first tensor with a number that is not finite, and for which `counts(number, place)`.
template <class Counts>
std::optional<std::size_t> find_not_finite(Tensors tensors, Counts counts) {
  std::optional<std::size_t> found;
  Tile wide;
  for_each_piece(tensors, [&](const Piece& piece) {
    const auto* const floats = reinterpret_cast<const float*>(piece.data);
    if (found) return;
    if (piece.dtype == DType::float32 && all_finite<std::uint32_t>(floats, piece.count)) return;
    widen(piece, wide.data());
    if (all_finite<std::uint64_t>(wide.data(), piece.count)) return;
    for (std::size_t i = 0; i < piece.count; ++i) {
      if (!std::isfinite(wide[i]) && counts(wide[i], piece.offset + i)) found = piece.tensor;
    }
  });
  return found;
}

}  // namespace

std::size_t length(Tensors tensors) {
  std::size_t count = 0;
  for (const Buffer& tensor : tensors) count += as_real(tensor).count;
  return count;
}

void read(Tensors tensors, std::span<double> values) {
  require_length(values.size(), length(tensors));
  for_each_piece(tensors, [&](const Piece& piece) { widen(piece, &values[piece.offset]); });
}

void read_part(Tensors tensors, std::size_t first, std::span<double> values) {
  for (const Buffer& tensor : tensors) {
    const Buffer real = as_real(tensor);
    const std::size_t skipped = std::min(first, real.count);
    const std::size_t count = std::min(real.count - skipped, values.size());
    const Buffer part = real.slice(skipped, count);
    read({&part, 1}, values.first(count));
    first -= skipped;
    values = values.subspan(count);
  }
  require_length(values.size(), 0);
}

void for_each_tile(Tensors tensors, FunctionRef<void(std::size_t, std::span<double>)> action) {
  Tile wide;
  for_each_piece(tensors, [&](const Piece& piece) {
    widen(piece, wide.data());
    action(piece.offset, std::span(wide.data(), piece.count));
  });
}

void write(std::span<const double> values, Tensors tensors) {
  require_length(values.size(), length(tensors));
  for_each_piece(tensors, [&](const Piece& piece) { narrow(&values[piece.offset], piece); });
}

void read_changes(Tensors tensors, std::span<double> values, double gain) {
  require_length(values.size(), length(tensors));
  Tile now;
  Tile before;
  alignas(double) std::array<std::byte, sizeof(Tile)> room;
  for_each_piece(tensors, [&](const Piece& piece) {
    double* const kept = &values[piece.offset];
    const Buffer rounded(room.data(), piece.count, piece.dtype);
    narrow(kept, rounded);
    widen(rounded, before.data());
    widen(piece, now.data());
    for (std::size_t i = 0; i < piece.count; ++i) {
      if (now[i] == before[i]) continue;
      const double step = now[i] - before[i];
      // A damped change may be below the tensor's precision, so those have to add up in `kept`.
      const double moved = gain < 1 ? kept[i] + (gain * step) : now[i] + ((gain - 1) * step);
      kept[i] = std::isinf(before[i]) ? now[i] : moved;
    }
  });
}

void accumulate(Tensors tensors, double weight, std::span<double> sum) {
  require_length(sum.size(), length(tensors));
  if (weight == 0) return;  // Nought times infinity would be NaN.
  Tile wide;
  for_each_piece(tensors, [&](const Piece& piece) {
    widen(piece, wide.data());
    double* const part = &sum[piece.offset];
    for (std::size_t i = 0; i < piece.count; ++i) part[i] += weight * wide[i];
  });
}

std::optional<std::size_t> find_diverged(Tensors tensors, std::span<const double> before) {
  if (!before.empty()) require_length(before.size(), length(tensors));
  return find_not_finite(tensors, [&](double value, std::size_t place) {
    return before.empty() || value != before[place];
  });
}

std::optional<std::size_t> find_unfit(Tensors tensors, std::size_t parameters) {
  const std::size_t trained = length(tensors.first(parameters));
  return find_not_finite(tensors, [&](double value, std::size_t place) {
    return place < trained || std::isnan(value);
  });
}

void blend(std::span<double> values, std::span<const double> target, double share) {
  require_length(values.size(), target.size());
  if (share == 1) {
    std::ranges::copy(target, values.begin());
    return;
  }
  for (std::size_t i = 0; i < values.size(); ++i) {
    const double mixed = ((1 - share) * values[i]) + (share * target[i]);
    values[i] = values[i] == target[i] ? values[i] : mixed;  // What both agree on stays exact.
  }
}

double total_weight(Group& group, const Outcome& outcome, double weight,
                    const CallOptions& options) {
  long double sum = 0;
  for (const Sizes& each :
       agree(group, outcome, {}, {std::bit_cast<std::uint64_t>(weight)}, options)) {
    sum += std::bit_cast<double>(each[0]);
  }
  if (sum == 0) throw std::invalid_argument("every rank's weight is 0, so there is no average");
  if (sum > std::numeric_limits<double>::max()) {
    throw std::invalid_argument("the sum of the ranks' weights overflows");
  }
  return static_cast<double>(sum);
}

void average(Group& group, Tensors tensors, double weight, const CallOptions& options) {
  std::vector<Buffer> batch;
  std::shared_ptr<std::byte> memory;
  const Outcome reserved = attempt([&] {
    batch.reserve(tensors.size() + (batch_length / tile) + 1);
    memory =
        Access::allocate(group, std::min(length(tensors), batch_length + tile) * sizeof(double));
  });
  const double total = total_weight(group, reserved, weight, options);
  std::size_t filled = 0;
  const auto finish_batch = [&] {
    const std::span sum(reinterpret_cast<double*>(memory.get()), std::exchange(filled, 0));
    std::ranges::fill(sum, 0.0);
    accumulate(batch, weight, sum);
    group.all_reduce(sum, Op::sum, options);
    for (double& value : sum) value /= total;
    write(sum, batch);
    batch.clear();
  };
  for_each_piece(tensors, [&](const Piece& piece) {
    batch.emplace_back(piece.data, piece.count, piece.dtype);
    filled += piece.count;
    if (filled >= batch_length) finish_batch();
  });
  if (filled > 0) finish_batch();
}

}  // namespace instep::detail::flat
