#include "cluster/transfer_thread.hpp"

#include <condition_variable>
#include <deque>
#include <mutex>

namespace instep::detail {
namespace {

struct RunningTransfer {
  Transfer transfer;
  std::vector<Network::Finish> finishes = {};

  std::optional<std::string> run() {
    try {
      for (const auto& [data, peer] : transfer.receives) {
        finishes.push_back(transfer.network->start_receive(data, peer, transfer.lane));
      }
      for (const auto& [data, peer] : transfer.sends) {
        finishes.push_back(transfer.network->start_send(data, peer, transfer.lane));
      }
      for (const auto& finish : finishes) finish();
      return std::nullopt;
    } catch (const std::exception& error) {
      return error.what();
    }
  }
};

/// The network may still write to a failed transfer's memory, and destroying it may block.
void keep_for_good(RunningTransfer running) {
  static std::mutex mutex;
  static auto* const kept = new std::deque<RunningTransfer>;
  const std::scoped_lock lock(mutex);
  kept->push_back(std::move(running));
}

}  // namespace

struct TransferThread::Queue {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Transfer> waiting;
  bool running = false;
  bool closed = false;
};

TransferThread::TransferThread() : queue_(std::make_shared<Queue>()) {}

TransferThread::~TransferThread() {
  if (!thread_.joinable()) return;
  std::unique_lock lock(queue_->mutex);
  queue_->closed = true;
  queue_->waiting.clear();
  const bool running = queue_->running;
  lock.unlock();
  queue_->changed.notify_one();
  if (running) {
    thread_.detach();
  } else {
    thread_.join();
  }
}

void TransferThread::submit(Transfer transfer) {
  if (!thread_.joinable()) thread_ = std::thread(serve, queue_);
  {
    const std::scoped_lock lock(queue_->mutex);
    queue_->waiting.push_back(std::move(transfer));
  }
  queue_->changed.notify_one();
}

void TransferThread::serve(const std::shared_ptr<Queue>& queue) {
  std::unique_lock lock(queue->mutex);
  while (true) {
    queue->changed.wait(lock, [&] { return queue->closed || !queue->waiting.empty(); });
    if (queue->closed) return;
    RunningTransfer running{std::move(queue->waiting.front())};
    queue->waiting.pop_front();
    queue->running = true;
    lock.unlock();
    const auto error = running.run();
    lock.lock();
    queue->running = false;
    if (!queue->closed) running.transfer.on_end(error);
    if (error || queue->closed) keep_for_good(std::move(running));
  }
}

}  // namespace instep::detail
