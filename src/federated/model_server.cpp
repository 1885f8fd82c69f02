#include "federated/model_server.hpp"

#include <algorithm>

#include "group/core.hpp"
#include "monitor/process_state.hpp"

namespace instep::detail {
namespace {

// A Request, then the update if its weight is not 0, then the client's state if it has one. A
// Reply, then the lost ranks if there are any, then the model if its version is new to the client.
struct Request {
  double weight = 0;
  std::int64_t version = 0;
  std::int64_t client = 0;
  std::size_t state_bytes = 0;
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

}  // namespace

Receipt submit_update(RunChannel& channel, const Submission& submission, std::span<double> model) {
  const Request request{submission.weight, submission.version, submission.client,
                        submission.state.size()};
  send(channel, std::span(&request, 1), 0);
  if (request.weight > 0) send(channel, submission.update, 0);
  if (request.state_bytes > 0) send(channel, std::as_bytes(std::span(submission.state)), 0);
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

ModelServer::ModelServer(RunChannel channel, Ledger start, std::int64_t updates)
    : channel_(std::move(channel)),
      updates_(updates),
      inbox_(channel_.group.size() > 1 ? start.model.snapshot()->size() : 0),
      ledger_(std::move(start)),
      statuses_(static_cast<std::size_t>(channel_.group.size()), Status::present),
      over_(ledger_.count >= updates) {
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
  Receipt receipt = take(submission);
  const Snapshot snapshot = ledger_.model.snapshot();
  lock.unlock();
  if (receipt.version != submission.version) copy_model(snapshot, model);
  return receipt;
}

void ModelServer::drop(std::int64_t client) {
  const std::scoped_lock lock(mutex_);
  ledger_.model.drop(client);
}

Ledger ModelServer::ledger() {
  std::unique_lock lock(mutex_);
  Ledger copy = ledger_;
  lock.unlock();
  copy.model.flush();
  return copy;
}

ModelServer::Ending ModelServer::finish(std::span<double> model) {
  // The caller's thread takes over, so that its wait is checked for Ctrl-C and for deadlock.
  stop_thread();
  if (error_) std::rethrow_exception(error_);
  end_run();
  serve(false);
  copy_model(ledger_.model.snapshot(), model);
  return {ranks_that_are(Status::lost), starved_};
}

void ModelServer::serve(bool in_background) {
  Core& core = Access::core(channel_.group);
  // An idle server keeps nobody waiting, so no timeout applies to it.
  const CallOptions idle =
      in_background ? channel_.options.with_timeout(no_timeout) : channel_.options;
  while (true) {
    std::unique_lock lock(mutex_);
    std::vector<int> clients = ranks_that_are(Status::present);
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
      for (const int rank : error.ranks()) lose(rank);
      end_if_starved();
    }
  }
}

bool ModelServer::answer(int rank) {
  Request request;
  receive(channel_, std::span(&request, 1), rank);
  if (rank == 0) return false;
  if (request.weight > 0) receive(channel_, std::span(inbox_), rank);
  std::string state(request.state_bytes, 0);
  if (!state.empty()) receive(channel_, std::as_writable_bytes(std::span(state)), rank);

  std::unique_lock lock(mutex_);
  if (request.leaves != 0) {
    if (rank < std::ssize(ledger_.clients)) end_run();
    statuses_.at(static_cast<std::size_t>(rank)) = Status::left;
    return true;
  }
  const Receipt receipt = take({inbox_, request.weight, request.version, request.client, state});
  const Snapshot snapshot = ledger_.model.snapshot();
  lock.unlock();

  const Reply reply{receipt.number,       receipt.staleness,    receipt.version,
                    receipt.late ? 1 : 0, receipt.over ? 1 : 0, std::ssize(receipt.lost)};
  send(channel_, std::span(&reply, 1), rank);
  if (!receipt.lost.empty()) send(channel_, std::span(receipt.lost), rank);
  if (receipt.version != request.version) send(channel_, std::span(*snapshot), rank);
  return true;
}

Receipt ModelServer::take(const Submission& submission) {
  Ledger::Client& client = ledger_.clients.at(static_cast<std::size_t>(submission.client));
  Receipt receipt;
  receipt.staleness = ledger_.model.version() - submission.version;
  receipt.late = over_;
  client.is_useful = submission.weight > 0;
  if (client.is_useful) client.weight = submission.weight;
  if (!over_) {
    ++client.turns;
    client.state = std::make_shared<std::string>(submission.state);
  }
  if (!client.is_useful) {
    end_if_starved();
  } else if (!over_) {
    ledger_.model.add(submission.client, submission.update, submission.weight, receipt.staleness);
    ++client.updates;
    receipt.number = ledger_.count++;
    if (ledger_.count == updates_) end_run();
  }
  receipt.version = ledger_.model.version();
  receipt.over = over_;
  receipt.lost = ranks_that_are(Status::lost);
  return receipt;
}

void ModelServer::lose(int rank) {
  statuses_.at(static_cast<std::size_t>(rank)) = Status::lost;
  if (over_) return;
  for (std::int64_t client = rank; client < std::ssize(ledger_.clients);
       client += std::ssize(statuses_)) {
    ledger_.model.drop(client);
  }
}

void ModelServer::end_if_starved() {
  if (over_) return;
  for (std::size_t client = 0; client < ledger_.clients.size(); ++client) {
    const bool lives = statuses_[client % statuses_.size()] == Status::present;
    if (lives && ledger_.clients[client].is_useful) return;
  }
  starved_ = true;
  end_run();
}

void ModelServer::end_run() {
  over_ = true;
  ledger_.model.flush();
}

std::vector<int> ModelServer::ranks_that_are(Status wanted) const {
  std::vector<int> ranks;
  for (std::size_t rank = 0; rank < statuses_.size(); ++rank) {
    if (statuses_[rank] == wanted) ranks.push_back(static_cast<int>(rank));
  }
  return ranks;
}

}  // namespace instep::detail
