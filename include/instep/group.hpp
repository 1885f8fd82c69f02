// A set of ranks and the calls that they make together.
#pragma once

#include <cstdint>
#include <memory>
#include <numeric>
#include <optional>
#include <source_location>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include "instep/buffer.hpp"
#include "instep/detail/function_ref.hpp"
#include "instep/errors.hpp"
#include "instep/options.hpp"
#include "instep/work.hpp"

namespace instep {

class Group;

namespace detail {
/// Collective. Runs `allocate`, so that a lack of memory on one rank reaches all. `bytes` is about
/// the most that any rank takes, and the same on all; little needs no communication.
void allocate_together(Group& group, std::size_t bytes, FunctionRef<void()> allocate,
                       const CallOptions& options);
}  // namespace detail

/// All ranks make the same collective calls in the same order. A Group is a handle: copies share
/// one group, which this rank leaves when the last copy goes.
///
/// Data is a Buffer, and data with a block for each rank is Blocks; a `std::span` converts to both.
/// A collective's input and output may overlap in any way: all input counts as read first, and the
/// output's blocks as written in rank order. That costs a copy of the output, unless the only
/// overlap is that a rank's block for itself is the very block that it goes to.
///
/// Each call but subgroup() and the two gathers that find their counts has a form that ends in
/// `_async` and returns a Work. Collectives run in the order in which they were asked for.
class Group {
  using Here = std::source_location;

 public:
  /// Joins the ranks that torchrun, mpirun or srun started. Without a launcher the group has one.
  /// `from_environment({.name = ..., .timeout = ...})` names it in errors and bounds its waits.
  static Group from_environment(const GroupOptions& options = {});

  explicit Group(std::shared_ptr<detail::Core> core) : core_(std::move(core)) {}

  /// This rank's number, from 0.
  [[nodiscard]] int rank() const;
  /// The number of ranks.
  [[nodiscard]] int size() const;

  /// Every rank passes the same list. Members are numbered in its order; others get std::nullopt.
  std::optional<Group> subgroup(const std::vector<int>& ranks,
                                const CallOptions& options = Here::current());

  /// Returns when all ranks have called it.
  void barrier(const CallOptions& options = Here::current());
  /// Replaces `data` by the root's, in place.
  void broadcast(Buffer data, int root, const CallOptions& options = Here::current());
  /// Combines all ranks' `data` in place. Only the root's changes.
  void reduce(Buffer data, Op op, int root, const CallOptions& options = Here::current());
  /// Combines all ranks' `data` in place, on every rank.
  void all_reduce(Buffer data, Op op, const CallOptions& options = Here::current());
  /// Puts each rank's `input` into its block of the root's `output`. No other `output` is used.
  void gather(ConstBuffer input, Blocks output, int root,
              const CallOptions& options = Here::current());
  /// Puts each rank's `input` into its block of every rank's `output`.
  void all_gather(ConstBuffer input, Blocks output, const CallOptions& options = Here::current());
  /// Gives each rank its block of the root's `input`. No other `input` is used.
  void scatter(ConstBlocks input, Buffer output, int root,
               const CallOptions& options = Here::current());
  /// Gives each rank the combination of its block of all ranks' `input`.
  void reduce_scatter(ConstBlocks input, Buffer output, Op op,
                      const CallOptions& options = Here::current());
  /// Block j of rank i's `input` becomes block i of rank j's `output`.
  void all_to_all(ConstBlocks input, Blocks output, const CallOptions& options = Here::current());

  /// Messages of one sender and tag arrive in order. A large send waits for its receive.
  void send(ConstBuffer data, int destination, std::int64_t tag = 0,
            const CallOptions& options = Here::current());
  /// `source` may be `any_source`. Returns the sender.
  int receive(Buffer data, int source, std::int64_t tag = 0,
              const CallOptions& options = Here::current());

  /// The asynchronous forms of the calls above.
  Work barrier_async(const CallOptions& options = Here::current());
  Work broadcast_async(Buffer data, int root, const CallOptions& options = Here::current());
  Work reduce_async(Buffer data, Op op, int root, const CallOptions& options = Here::current());
  Work all_reduce_async(Buffer data, Op op, const CallOptions& options = Here::current());
  Work gather_async(ConstBuffer input, Blocks output, int root,
                    const CallOptions& options = Here::current());
  Work all_gather_async(ConstBuffer input, Blocks output,
                        const CallOptions& options = Here::current());
  Work scatter_async(ConstBlocks input, Buffer output, int root,
                     const CallOptions& options = Here::current());
  Work reduce_scatter_async(ConstBlocks input, Buffer output, Op op,
                            const CallOptions& options = Here::current());
  Work all_to_all_async(ConstBlocks input, Blocks output,
                        const CallOptions& options = Here::current());
  Work send_async(ConstBuffer data, int destination, std::int64_t tag = 0,
                  const CallOptions& options = Here::current());
  Work receive_async(Buffer data, int source, std::int64_t tag = 0,
                     const CallOptions& options = Here::current());

  /// Gathers any number of values from each rank, and returns a vector for each. Off the root the
  /// result is empty. If a rank has no memory for it, that rank throws std::bad_alloc and the
  /// others a RemoteError, and the group stays usable.
  template <class T, std::size_t Extent>
  auto gather(std::span<T, Extent> input, int root, const CallOptions& options = Here::current()) {
    auto result = room_for<T>(input.size(), rank() == root, options);
    gather(input, blocks_of(result), root, options);
    return result;
  }

  /// The same, on every rank.
  template <class T, std::size_t Extent>
  auto all_gather(std::span<T, Extent> input, const CallOptions& options = Here::current()) {
    auto result = room_for<T>(input.size(), true, options);
    all_gather(input, blocks_of(result), options);
    return result;
  }

 private:
  friend struct detail::Access;

  template <class T>
  auto room_for(std::size_t count, bool wanted, const CallOptions& options) {
    std::vector<std::size_t> counts(static_cast<std::size_t>(size()));
    const CallOptions named =
        options.label.empty() ? options.with_label("an uneven gather") : options;
    all_gather(std::span(&count, 1), std::span(counts), named);
    std::vector<std::vector<std::remove_const_t<T>>> room;
    const auto allocate = [&] {
      if (!wanted) return;
      for (const std::size_t each : counts) room.emplace_back(each);
    };
    const std::size_t bytes = std::reduce(counts.begin(), counts.end()) * sizeof(T);
    detail::allocate_together(*this, bytes, allocate, named);
    return room;
  }

  template <class T>
  static Blocks blocks_of(std::vector<std::vector<T>>& vectors) {
    std::vector<Buffer> blocks;
    blocks.reserve(vectors.size());
    for (auto& vector : vectors) blocks.emplace_back(std::span(vector));
    return blocks;
  }

  std::shared_ptr<detail::Core> core_;
};

}  // namespace instep
