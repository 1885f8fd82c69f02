// Runs network transfers, which cannot be interrupted, on a thread that can be left behind.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "instep/detail/network.hpp"

namespace instep::detail {

struct Transfer {
  struct Leg {
    std::span<std::byte> data;
    int peer;
  };

  std::shared_ptr<Network> network;
  int lane;
  std::vector<Leg> sends;
  std::vector<Leg> receives;
  std::shared_ptr<const void> memory;  ///< Owns what the legs point to.
  /// Gets the network's error, if any. Never called once the thread is destroyed.
  std::function<void(const std::optional<std::string>&)> on_end;
};

class TransferThread {
 public:
  TransferThread();
  TransferThread(const TransferThread&) = delete;
  TransferThread& operator=(const TransferThread&) = delete;
  /// Does not wait for a transfer under way: the thread keeps it, and its network, for good.
  ~TransferThread();

  /// Transfers go one after another.
  void submit(Transfer transfer);

 private:
  struct Queue;

  static void serve(const std::shared_ptr<Queue>& queue);

  std::shared_ptr<Queue> queue_;
  std::thread thread_;
};

}  // namespace instep::detail
