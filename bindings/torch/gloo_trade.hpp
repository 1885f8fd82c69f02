// An all-to-all among leaders, made of Gloo's messages.
#pragma once

#include <future>

#include "backend.hpp"
#include "instep/detail/network.hpp"

namespace instep::adapter {

/// It has a thread, since a message has no future, and blocks while it connects.
///
/// A message that is dropped half way keeps Gloo's thread spinning, and Gloo's destructor waiting
/// for that. The only remedy is a wait that times out, at which Gloo closes all its connections.
class Trade {
 public:
  /// A lent one needs `is_connected`.
  Trade(c10d::Backend& gloo, detail::Transfer transfer, int tag, bool is_connected,
        detail::Network::OnEnd on_end);

  [[nodiscard]] bool has_ended() const;
  void stop_if_lent();
  /// Closes all of Gloo's connections, if this has ended.
  void disconnect() const;

 private:
  void post();
  void finish();

  c10d::Backend& gloo_;
  detail::Transfer transfer_;
  int tag_;
  detail::Network::OnEnd on_end_;
  std::optional<std::string> failure_;
  std::vector<c10::intrusive_ptr<c10d::Work>> works_;
  std::future<void> thread_;  // Last, since destroying it waits for the thread.
};

}  // namespace instep::adapter
