// Collective calls drawn from a seed, each with the result that one process would compute.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <random>
#include <vector>

#include "instep/detail/call.hpp"
#include "instep/group.hpp"

namespace instep::test {

using detail::Operation;

inline constexpr auto collectives =
    std::to_array({Operation::barrier, Operation::broadcast, Operation::reduce,
                   Operation::all_reduce, Operation::gather, Operation::all_gather,
                   Operation::scatter, Operation::reduce_scatter, Operation::all_to_all});

/// Where the buffers lie. With `mixed`, the seed decides for each buffer of each rank.
enum class Memory : std::uint8_t { ordinary, shared, mixed };

/// The same on every rank.
struct Recipe {
  Operation operation = Operation::barrier;
  DType dtype = DType::float32;  ///< uint8, int32, float32 or float64.
  Op op = Op::sum;
  int root = 0;  ///< Taken modulo the group's size.
  std::size_t bytes = 0;
  bool uneven = false;
  bool asynchronous = false;
  /// Floats whose sums round. These match the model only where the order of summing is its own.
  bool rounds = false;
  Memory memory = Memory::ordinary;
  std::uint64_t seed = 0;

  /// Sizes lie around each of the engine's thresholds, up to `most_bytes`.
  static Recipe random(std::mt19937_64& random, std::size_t most_bytes);
};

/// One rank's part in a recipe. Making it makes the call.
class Trial {
 public:
  static std::unique_ptr<Trial> start(Group& group, const Recipe& recipe);

  Trial() = default;
  Trial(const Trial&) = delete;
  Trial& operator=(const Trial&) = delete;
  virtual ~Trial() = default;

  /// Waits for the call, and throws std::logic_error if any byte is not the model's.
  virtual void check() = 0;
};

/// Random collectives on the group and its subgroups, mixed with messages and delays.
void run_random_program(Group& world, std::uint64_t seed, std::int64_t calls,
                        std::size_t most_bytes);

}  // namespace instep::test
