// The control connections, and the thread that reads them whatever the user's program does.
#pragma once

#include <chrono>
#include <map>
#include <mutex>
#include <string>
#include <thread>

#include "call/wire.hpp"
#include "monitor/group_state.hpp"

namespace instep::detail {

/// An open connection to a rank on another host.
struct Contact {
  os::Fd socket;
  Identity identity;
};

enum class Topic : std::uint8_t {
  inquiry,
  answer,
  failure,
  mismatched,
  goodbye,
  digest,
  add,
  added,
  packet,
  credit,
};

/// A transfer fails when a peer dies, so the control connections get a moment to say who did.
struct NetworkError {
  std::string text;
  std::chrono::steady_clock::time_point at = std::chrono::steady_clock::now();

  [[nodiscard]] bool stays_unexplained() const {
    return std::chrono::steady_clock::now() - at > std::chrono::seconds(2);
  }
};

class Channel {
 public:
  /// Called on the channel's thread.
  class Listener {
   public:
    /// False for a body that makes no sense, which ends the connection.
    virtual bool on_message(int rank, Topic topic, std::string_view body) = 0;
    virtual void on_loss(int rank, const std::string& how) = 0;

   protected:
    ~Listener() = default;
  };

  Channel(std::map<int, Contact>& contacts, Seconds host_timeout);
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel() { stop(); }

  void start(Listener& listener);
  /// Gives unsent messages a moment to leave, and ends the thread.
  void stop();

  /// Safe on any thread, and never waits. A message to a lost rank is dropped.
  void send(int rank, Topic topic, std::string_view body);
  void send_to_all(Topic topic, std::string_view body);
  /// Gives `rank` up as lost, unless the connection soon shows a better reason than `error`.
  void report_network_error(int rank, const std::string& error);

 private:
  struct Connection {
    os::Fd socket;  // Closed, under the lock, only by the channel's thread.
    std::string unsent = {};
    std::string received = {};
    std::optional<NetworkError> network_error = std::nullopt;
  };

  void serve(Listener& listener);
  /// Returns the ranks whose sockets have news.
  Ranks poll(std::chrono::milliseconds limit);
  bool read(int rank, Listener& listener);
  void drop(int rank, const std::string& how, Listener& listener);
  void drop_if_lost(int rank, Listener& listener);
  void wake();
  bool is_finished();

  Seconds silence_limit_;
  os::Fd wakeup_;
  std::mutex mutex_;
  std::map<int, Connection> connections_;
  std::optional<std::chrono::steady_clock::time_point> stop_by_;
  std::thread thread_;
};

}  // namespace instep::detail
