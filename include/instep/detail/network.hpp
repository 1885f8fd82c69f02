// What carries bulk data among the hosts' leaders. instep has none of its own; torch's Gloo is one.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "instep/detail/call.hpp"

namespace instep::detail {

/// One block for each leader. The own leader's is copied, and an empty one does not travel.
using LeaderBlocks = std::vector<std::span<std::byte>>;

/// One collective among leaders, which are numbered by their hosts.
struct Transfer {
  /// all_reduce or broadcast, in place in `output`; all_gather of equal blocks; or all_to_all.
  Operation operation;
  std::span<std::byte> input = {};
  std::span<std::byte> output = {};
  DType dtype = DType::uint8;  ///< For all_reduce: int8, uint8, int32, int64, float32 or float64.
  Op reduction = Op::sum;
  int root = 0;
  LeaderBlocks sent = {};  ///< For all_to_all, as are the next two.
  LeaderBlocks received = {};
  bool is_lent = false;  ///< Whether some blocks are a user's memory, which needs `can_borrow`.
};

/// Transfers match in the order in which they start. One may never end, and only a lent one can be
/// stopped. Destroying a network may wait for its transfers.
class Network {
 public:
  /// Runs once, on any thread, with the transfer's error if it has failed.
  using OnEnd = std::function<void(const std::optional<std::string>&)>;

  Network() = default;
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;
  virtual ~Network() = default;

  /// What the other leaders need to reach this one.
  virtual std::string address() = 0;
  /// Takes every leader's address(), before the first transfer. None of these three waits.
  virtual void meet(const std::vector<std::string>& addresses) = 0;
  virtual void start(const Transfer& transfer, OnEnd on_end) = 0;

  /// Once true, it stays so.
  [[nodiscard]] virtual bool can_borrow() const = 0;
  /// After an error; no transfer follows. Once it returns, nothing touches memory that was lent.
  virtual void stop() = 0;
};

}  // namespace instep::detail
