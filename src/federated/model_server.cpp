#include "federated/model_server.hpp"

#include <algorithm>

#include "group/core.hpp"
#include "monitor/process_state.hpp"

namespace instep::detail {
namespace {

// A Request, then the update if its weight is not 0. A Reply, then the lost ranks if there are
// any, then the model if its version is new to the client.
struct Request {
  double weight = 0;
  std::int64_t version = 0;
  std::int64_t leaves = 0;
};

struct Reply {
  std::int64_t number, staleness, version, late, over, lost_count;
};

void send(RunChannel& channel, ConstBuffer data, int to) {
  channel.group.send(data, to, channel.tag, channel.options);
}

void receive(RunChannel& channel, Buffer data, int from) {
  channel.group.receive(data, from, channel.tag, channel.options);
}

void copy_model(const GlobalModel::Snapshot& snapshot, std::span<double> model) {
  if (model.size() != snapshot->size()) throw std::invalid_argument("a model has another length");
  std::ranges::copy(*snapshot, model.begin());
}

}  // namespace

Receipt submit_update(RunChannel& channel, const Submission& submission, std::span<double> model) {
  const Request request{.weight = submission.weight, .version = submission.version};
  send(channel, std::span(&request, 1), 0);
  if (request.weight > 0) send(channel, submission.update, 0);
  Reply reply{};
  receive(channel, std::span(&reply, 1), 0);
  std::vector<int> lost(static_cast<std::size_t>(reply.lost_count));
  if (!lost.empty()) receive(channel, std::span(lost), 0);
  if (reply.version != request.version) receive(channel, model, 0);
  return {reply.number, reply.staleness, reply.version, reply.late != 0, reply.over != 0, lost};
}

void leave_run(RunChannel& channel) {
  const Request request{.leaves = 1};
  send(channel, std::span(&request, 1), 0);
}

ModelServer::ModelServer(RunChannel channel, std::span<const double> start, UpdateRule rule,
                         std::int64_t updates)
    : channel_(std::move(channel)),
      updates_(updates),
      inbox_(channel_.group.size() > 1 ? start.size() : 0),
      model_(start, rule),
      standings_(static_cast<std::size_t>(channel_.group.size()), Standing::useful),
      over_(updates == 0) {
  if (channel_.group.size() == 1) return;
  thread_ = std::thread([this] {
    ProcessState::mark_own_thread();
    try {
      serve(true);
    } catch (const std::exception& error) {
      Access::core(channel_.group).abort(std::string("could not serve: ") + error.what());
      const std::scoped_lock lock(mutex_);
      error_ = std::current_exception();
    }
  });
}

ModelServer::~ModelServer() {
  runtime().unlocked([&] { stop_thread(); });
}

void ModelServer::stop_thread() {
  if (!thread_.joinable()) return;
  try {
    leave_run(channel_);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the thread sees it too.
  }
  thread_.join();
}

Receipt ModelServer::submit(const Submission& submission, std::span<double> model) {
  std::unique_lock lock(mutex_);
  if (error_) std::rethrow_exception(error_);
  Receipt receipt = take(0, submission);
  const GlobalModel::Snapshot snapshot = model_.snapshot();
  lock.unlock();
  if (receipt.version != submission.version) copy_model(snapshot, model);
  return receipt;
}

ModelServer::Ending ModelServer::finish(std::span<double> model) {
  // The caller's thread takes over, so that its wait is checked for Ctrl-C and for deadlock.
  stop_thread();
  if (error_) std::rethrow_exception(error_);
  end_run();
  serve(false);
  copy_model(model_.snapshot(), model);
  return {ranks_that_are({Standing::lost}), starved_};
}

void ModelServer::serve(bool in_background) {
  Core& core = Access::core(channel_.group);
  // An idle server keeps nobody waiting, so no timeout applies to it.
  const CallOptions idle =
      in_background ? channel_.options.with_timeout(no_timeout) : channel_.options;
  while (true) {
    std::unique_lock lock(mutex_);
    std::vector<int> clients = ranks_that_are({Standing::useful, Standing::useless});
    lock.unlock();
    std::erase(clients, 0);
    if (clients.empty()) return;
    if (in_background) clients.push_back(0);  // For the message that stops this thread.
    try {
      if (!answer(core.probe(clients, channel_.tag, true, idle).value().source)) return;
    } catch (const PeerLostError& error) {
      const GroupState& group_state = *core.parts().group_state;
      if (group_state.messages_have_failed() || !group_state.departures({0}).empty()) throw;
      lock.lock();
      for (const int rank : error.ranks()) set_standing(rank, Standing::lost);
    }
  }
}

bool ModelServer::answer(int client) {
  Request request;
  receive(channel_, std::span(&request, 1), client);
  if (client == 0) return false;
  if (request.weight > 0) receive(channel_, std::span(inbox_), client);

  std::unique_lock lock(mutex_);
  if (request.leaves != 0) {
    end_run();
    set_standing(client, Standing::left);
    return true;
  }
  const Receipt receipt = take(client, {inbox_, request.weight, request.version});
  const GlobalModel::Snapshot snapshot = model_.snapshot();
  lock.unlock();

  const Reply reply{receipt.number,       receipt.staleness,    receipt.version,
                    receipt.late ? 1 : 0, receipt.over ? 1 : 0, std::ssize(receipt.lost)};
  send(channel_, std::span(&reply, 1), client);
  if (!receipt.lost.empty()) send(channel_, std::span(receipt.lost), client);
  if (receipt.version != request.version) send(channel_, std::span(*snapshot), client);
  return true;
}

Receipt ModelServer::take(int client, const Submission& submission) {
  Receipt receipt;
  receipt.staleness = model_.version() - submission.version;
  receipt.late = over_;
  if (!over_ && submission.weight > 0) {
    model_.add(submission.update, submission.weight, receipt.staleness);
    receipt.number = count_++;
    if (count_ == updates_) end_run();
  }
  set_standing(client, submission.weight > 0 ? Standing::useful : Standing::useless);
  receipt.version = model_.version();
  receipt.over = over_;
  receipt.lost = ranks_that_are({Standing::lost});
  return receipt;
}

void ModelServer::set_standing(int client, Standing standing) {
  standings_.at(static_cast<std::size_t>(client)) = standing;
  if (over_ || std::ranges::count(standings_, Standing::useful) > 0) return;
  starved_ = true;
  end_run();
}

void ModelServer::end_run() {
  over_ = true;
  model_.flush();
}

std::vector<int> ModelServer::ranks_that_are(std::initializer_list<Standing> wanted) const {
  std::vector<int> ranks;
  for (std::size_t rank = 0; rank < standings_.size(); ++rank) {
    if (std::ranges::count(wanted, standings_[rank]) > 0) ranks.push_back(static_cast<int>(rank));
  }
  return ranks;
}

}  // namespace instep::detail
