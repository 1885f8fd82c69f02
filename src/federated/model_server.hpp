// Asynchronous federated learning: rank 0 keeps the global model, and answers each update at once.
#pragma once

#include <mutex>
#include <string>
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
  std::int64_t client = 0;
  std::string_view state = {};  ///< The client's own, for checkpoints.
};

/// What the server knows of a run. A copy is cheap, and consistent.
struct Ledger {
  struct Client {
    std::int64_t turns = 0;                    ///< Its submissions before the end, usable or not.
    std::int64_t updates = 0;                  ///< Those that this server has counted.
    double weight = 0;                         ///< The last one above 0.
    bool is_useful = true;                     ///< Unless its last submission was unusable.
    std::shared_ptr<const std::string> state;  ///< Null until it submits to this server.
  };

  GlobalModel model;
  std::vector<Client> clients;  ///< Client c trains on rank c % size.
  std::int64_t count = 0;       ///< Of the run's updates.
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
/// Each such rank's last message. It ends the run, unless the rank has no clients.
void leave_run(RunChannel& channel);

/// Serves on a thread that never needs the interpreter, so rank 0's own training delays nobody.
class ModelServer {
 public:
  ModelServer(RunChannel channel, Ledger start, std::int64_t updates);
  ModelServer(const ModelServer&) = delete;
  ModelServer& operator=(const ModelServer&) = delete;
  ~ModelServer();

  /// Rank 0's own submit_update.
  Receipt submit(const Submission& submission, std::span<double> model);

  /// For a client that is lost although its rank is not.
  void drop(std::int64_t client);

  /// As it would be if the run ended now.
  Ledger ledger();

  struct Ending {
    std::vector<int> lost;
    bool starved;  ///< It ended because no living client's latest update was usable.
  };
  /// Ends the run, and serves until all others have left or died. `model` becomes the final one.
  Ending finish(std::span<double> model);

 private:
  enum class Status : std::uint8_t { present, left, lost };

  void serve(bool in_background);
  /// False if the message tells the background thread to stop.
  bool answer(int rank);
  void stop_thread();

  // These need the lock.
  Receipt take(const Submission& submission);
  void lose(int rank);
  void end_if_starved();
  void end_run();
  [[nodiscard]] std::vector<int> ranks_that_are(Status wanted) const;

  RunChannel channel_;
  std::int64_t updates_;
  std::vector<double> inbox_;  // Only the thread that serves uses it.

  std::mutex mutex_;  // Guards the rest, and is never held during a message.
  Ledger ledger_;
  std::vector<Status> statuses_;  // By rank.
  bool over_ = false;
  bool starved_ = false;
  std::exception_ptr error_;

  std::thread thread_;
};

}  // namespace instep::detail
