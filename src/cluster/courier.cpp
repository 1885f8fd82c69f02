#include "cluster/courier.hpp"

#include <condition_variable>
#include <deque>
#include <mutex>

namespace instep::detail {
namespace {

struct Underway {
  Shipment shipment;
  std::vector<Network::Finish> finishes = {};

  std::optional<std::string> carry() {
    try {
      for (const auto& [data, peer] : shipment.receives) {
        finishes.push_back(shipment.network->start_receive(data, peer, shipment.lane));
      }
      for (const auto& [data, peer] : shipment.sends) {
        finishes.push_back(shipment.network->start_send(data, peer, shipment.lane));
      }
      for (const auto& finish : finishes) finish();
      return std::nullopt;
    } catch (const std::exception& error) {
      return error.what();
    }
  }
};

/// The network may still write to a failed shipment's memory, and destroying it may block.
void keep_for_good(Underway underway) {
  static std::mutex mutex;
  static auto* const kept = new std::deque<Underway>;
  const std::scoped_lock lock(mutex);
  kept->push_back(std::move(underway));
}

}  // namespace

struct Courier::Desk {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Shipment> waiting;
  bool carrying = false;
  bool closed = false;
};

Courier::Courier() : desk_(std::make_shared<Desk>()) {}

Courier::~Courier() {
  if (!thread_.joinable()) return;
  std::unique_lock lock(desk_->mutex);
  desk_->closed = true;
  desk_->waiting.clear();
  const bool carrying = desk_->carrying;
  lock.unlock();
  desk_->changed.notify_one();
  if (carrying) {
    thread_.detach();
  } else {
    thread_.join();
  }
}

void Courier::submit(Shipment shipment) {
  if (!thread_.joinable()) thread_ = std::thread(serve, desk_);
  {
    const std::scoped_lock lock(desk_->mutex);
    desk_->waiting.push_back(std::move(shipment));
  }
  desk_->changed.notify_one();
}

void Courier::serve(const std::shared_ptr<Desk>& desk) {
  std::unique_lock lock(desk->mutex);
  while (true) {
    desk->changed.wait(lock, [&] { return desk->closed || !desk->waiting.empty(); });
    if (desk->closed) return;
    Underway underway{std::move(desk->waiting.front())};
    desk->waiting.pop_front();
    desk->carrying = true;
    lock.unlock();
    const auto complaint = underway.carry();
    lock.lock();
    desk->carrying = false;
    if (!desk->closed) underway.shipment.on_end(complaint);
    if (complaint || desk->closed) keep_for_good(std::move(underway));
  }
}

}  // namespace instep::detail
