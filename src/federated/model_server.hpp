// Asynchronous federated learning: rank 0 keeps the global model, and answers each update at once.
#pragma once

#include <mutex>
#include <thread>

#include "federated/global_model.hpp"
#include "instep/group.hpp"

namespace instep::detail {

/// The messages of one run.
struct RunChannel {
  Group group;
  std::int64_t tag;
  CallOptions options;
};

struct Submission {
  std::span<const double> update;
  double weight;         ///< 0 if the update is unusable; it is then not read.
  std::int64_t version;  ///< Of the model that the client started from.
};

struct Receipt {
  std::int64_t number = -1;  ///< Among the run's updates; -1 if it did not count.
  std::int64_t staleness = 0;
  std::int64_t version = 0;  ///< Of the model that comes with it.
  bool late = false;         ///< The run was over before it came.
  bool over = false;
  std::vector<int> lost;
};

/// For ranks other than 0. `model` becomes the newest global model.
Receipt submit_update(RunChannel& channel, const Submission& submission, std::span<double> model);
/// Each such rank's last message. It ends the run, if that is not over yet.
void leave_run(RunChannel& channel);

/// Serves on a thread that never needs the interpreter, so rank 0's own training delays nobody.
class ModelServer {
 public:
  ModelServer(RunChannel channel, std::span<const double> start, UpdateRule rule,
              std::int64_t updates);
  ModelServer(const ModelServer&) = delete;
  ModelServer& operator=(const ModelServer&) = delete;
  ~ModelServer();

  /// Rank 0's own submit_update.
  Receipt submit(const Submission& submission, std::span<double> model);

  struct Ending {
    std::vector<int> lost;
    bool starved;  ///< It ended because no living client's latest update was usable.
  };
  /// Ends the run, and serves until all others have left or died. `model` becomes the final one.
  Ending finish(std::span<double> model);

 private:
  enum class Standing : std::uint8_t { useful, useless, left, lost };

  void serve(bool in_background);
  /// False if the message tells the background thread to stop.
  bool answer(int client);
  void stop_thread();

  // These need the lock.
  Receipt take(int client, const Submission& submission);
  void set_standing(int client, Standing standing);
  void end_run();
  [[nodiscard]] std::vector<int> ranks_that_are(std::initializer_list<Standing> wanted) const;

  RunChannel channel_;
  std::int64_t updates_;
  std::vector<double> inbox_;  // Only the thread that serves uses it.

  std::mutex mutex_;  // Guards the rest, and is never held during a message.
  GlobalModel model_;
  std::vector<Standing> standings_;
  std::int64_t count_ = 0;
  bool over_ = false;
  bool starved_ = false;
  std::exception_ptr error_;

  std::thread thread_;
};

}  // namespace instep::detail
