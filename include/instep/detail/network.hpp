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

/// One collective among leaders, which are numbered by their hosts.
struct Transfer {
  /// all_reduce or broadcast, in place in `output`; all_gather of equal blocks; or all_to_all.
  Operation operation;
  std::span<std::byte> input = {};
  std::span<std::byte> output = {};
  DType dtype = DType::uint8;  ///< For all_reduce: int8, uint8, int32, int64, float32 or float64.
  Op reduction = Op::sum;
  int root = 0;
  std::vector<std::size_t> sends = {};  ///< For all_to_all, the bytes to and from each leader.
  std::vector<std::size_t> receives = {};
};

/// Transfers match in the order in which they start. None can be stopped, and it may never end.
/// Destroying a network may wait for its transfers.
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
};

}  // namespace instep::detail
