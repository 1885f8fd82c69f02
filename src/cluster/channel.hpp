// A process's control port and connections, which serve all its groups, and the thread that reads
// them whatever the user's program does.
#pragma once

#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <thread>
#include <vector>

#include "cluster/connection.hpp"

namespace instep::detail {

/// Every call is safe on any thread. A connection opens with its first frame, and closes when no
/// inbox uses it any more.
class Channel {
 public:
  /// Called on the channel's thread.
  class Listener {
   public:
    virtual void on_frame(const Heading& heading, std::string body) = 0;
    virtual void on_loss(std::uint64_t process_id, const std::string& how) = 0;
    /// All that the channel had read by `read_at` has been passed on.
    virtual void on_alarm(Instant read_at) = 0;

   protected:
    ~Listener() = default;
  };

  struct Traffic {
    std::map<Topic, std::uint64_t> frames_sent;
    std::size_t connections = 0;
  };

  /// That of a ProcessState's process(). It lasts as long as somebody holds it.
  static std::shared_ptr<Channel> of(std::uint64_t process, Seconds host_timeout);

  explicit Channel(Seconds host_timeout);
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  /// Gives unsent frames a moment to leave.
  ~Channel();

  Endpoint listen_on(const std::string& address);

  /// An inbox holds its frames until it has a listener. So many `callers` may probe the port.
  void open(std::uint64_t inbox, std::size_t callers);
  void serve(std::uint64_t inbox, Listener& listener);
  /// On return, its listener is not called any more.
  void close(std::uint64_t inbox);

  /// Never waits. A frame to a process that has just been lost is dropped.
  void send(const Endpoint& endpoint, const Heading& heading, std::string_view body,
            std::string_view tail = {});
  /// The inbox will send nothing more to that process id.
  void release(std::uint64_t inbox, std::uint64_t process_id);
  /// Its listener gets on_alarm() at `time`, unless it has asked for an earlier one.
  void set_alarm(std::uint64_t inbox, Instant time);
  std::size_t unsent_bytes(std::uint64_t process_id);
  /// Whether all that the inbox has sent would arrive even if this process ended now.
  bool is_delivered(std::uint64_t inbox);
  /// Whether the network is holding back something that this process has sent.
  bool is_lagging();
  Traffic traffic();

  /// Ends the thread and all connections, as the end of the process would.
  void stop();

 private:
  struct Line {
    Connection connection;
    std::uint64_t process_id = 0;        ///< 0 for a caller that has not yet proved who it is.
    std::set<std::uint64_t> users = {};  ///< Of one that this end has dialled.
    bool is_ending = false;
    bool is_over = false;
  };

  struct Arrival {
    Heading heading;
    std::string body;
    Line* line;  ///< Null once that is over.
  };

  struct Inbox {
    std::size_t callers;
    Listener* listener = nullptr;
  };

  struct Loss {
    std::string how;
    Instant at;
  };

  void run();
  bool is_finished();
  /// Returns the lines that have news.
  std::vector<Line*> poll();
  void accept(const os::Fd& port);
  void read(Line& line);
  void review();
  void deliver();
  void drop_user(Line& line, std::uint64_t inbox);
  void wake();

  const Seconds host_timeout_;
  const std::uint64_t process_id_;
  const std::string token_;
  const os::Fd wakeup_;

  std::mutex delivering_;  // Held while listeners run. Taken before mutex_.
  std::mutex mutex_;
  std::map<std::string, os::Fd> ports_;
  std::map<std::uint64_t, Inbox> inboxes_;
  std::map<std::uint64_t, Instant> alarms_;
  std::list<Line> lines_;  // Only the channel's thread removes any.
  std::map<std::uint64_t, Line*> dialled_;
  std::map<std::uint64_t, Loss> losses_;
  std::map<Topic, std::uint64_t> frames_sent_;
  std::optional<Instant> stop_by_;

  // The channel's thread alone uses these.
  std::vector<Arrival> arrivals_;
  Instant reviewed_;
  Instant next_check_;
  Instant ports_rest_until_;
  std::thread thread_;
};

}  // namespace instep::detail
