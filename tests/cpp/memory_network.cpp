#include "memory_network.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <stdexcept>
#include <vector>

namespace instep::test {
namespace {

using Clock = std::chrono::steady_clock;
using Direction = MemoryNetwork::Direction;
using Stage = MemoryNetwork::Stage;

struct Fault {
  MemoryNetwork::Filter filter;
  std::chrono::milliseconds stall = {};
  std::optional<Stage> failure = std::nullopt;
  int seen = 0;

  bool picks(int rank, int lane, Direction direction) {
    if (filter.rank.value_or(rank) != rank || filter.lane.value_or(lane) != lane ||
        filter.direction.value_or(direction) != direction) {
      return false;
    }
    const int number = seen++;
    return filter.nth.value_or(number) == number;
  }
};

/// One end of a transfer.
struct Leg {
  std::span<std::byte> data;
  Clock::time_point held_until = {};
  std::optional<Stage> failure = std::nullopt;
  bool landed = false;
};

/// The open transfers from one rank to another on one lane, oldest first.
struct Route {
  std::deque<std::shared_ptr<Leg>> sends;
  std::deque<std::shared_ptr<Leg>> receives;
  std::optional<Clock::time_point> held_until;  ///< Set while only a stall keeps the oldest open.
};

}  // namespace

struct MemoryNetwork::State {
  std::mutex mutex;
  std::condition_variable changed;
  std::map<std::array<int, 3>, Route> routes;
  std::vector<Fault> faults;
  bool fault_has_struck = false;
  bool closed = false;
  int waiting = 0;

  /// Lands what can land now, and returns how many transfers those are. Needs the lock.
  int deliver(Route& route) {
    int landed = 0;
    route.held_until.reset();
    for (; !closed && !route.sends.empty() && !route.receives.empty(); ++landed) {
      Leg& send = *route.sends.front();
      Leg& receive = *route.receives.front();
      if (send.failure || receive.failure) break;
      if (const auto until = std::max(send.held_until, receive.held_until); Clock::now() < until) {
        route.held_until = until;
        fault_has_struck = true;
        break;
      }
      EXPECT_EQ(send.data.size(), receive.data.size());
      std::copy_n(send.data.begin(), std::min(send.data.size(), receive.data.size()),
                  receive.data.begin());
      send.landed = receive.landed = true;
      route.sends.pop_front();
      route.receives.pop_front();
    }
    changed.notify_all();
    return landed;
  }

  void finish(Route& route, const Leg& leg) {
    std::unique_lock lock(mutex);
    if (leg.failure) throw std::runtime_error(failure_text);
    ++waiting;
    while (!leg.landed && !closed) {
      if (const auto until = route.held_until; !until) {
        changed.wait(lock);
      } else if (changed.wait_until(lock, *until) == std::cv_status::timeout) {
        deliver(route);
      }
    }
    --waiting;
    if (closed) changed.notify_all();
    if (!leg.landed) throw std::runtime_error("the test's network is gone");
  }
};

class MemoryNetwork::Endpoint final : public detail::Network {
 public:
  Endpoint(std::shared_ptr<State> state, int rank) : state_(std::move(state)), rank_(rank) {}

  Finish start_send(std::span<std::byte> data, int peer, int lane) override {
    return start(Direction::send, data, peer, lane);
  }

  Finish start_receive(std::span<std::byte> data, int peer, int lane) override {
    return start(Direction::receive, data, peer, lane);
  }

 private:
  Finish start(Direction direction, std::span<std::byte> data, int peer, int lane) {
    const std::scoped_lock lock(state_->mutex);
    const auto leg = std::make_shared<Leg>(Leg{.data = data});
    for (Fault& fault : state_->faults) {
      if (!fault.picks(rank_, lane, direction)) continue;
      leg->held_until = std::max(leg->held_until, Clock::now() + fault.stall);
      if (!fault.failure) continue;
      leg->failure = fault.failure;
      state_->fault_has_struck = true;
    }
    const bool sends = direction == Direction::send;
    Route& route = state_->routes[{sends ? rank_ : peer, sends ? peer : rank_, lane}];
    (sends ? route.sends : route.receives).push_back(leg);
    state_->deliver(route);
    if (leg->failure == Stage::start) throw std::runtime_error(failure_text);
    return [state = state_, &route, leg] { state->finish(route, *leg); };
  }

  std::shared_ptr<State> state_;
  int rank_;
};

MemoryNetwork::MemoryNetwork() : state_(std::make_shared<State>()) {}

MemoryNetwork::~MemoryNetwork() {
  std::unique_lock lock(state_->mutex);
  state_->closed = true;
  state_->changed.notify_all();
  state_->changed.wait(lock, [&] { return state_->waiting == 0; });
}

std::shared_ptr<detail::Network> MemoryNetwork::endpoint(int rank) const {
  return std::make_shared<Endpoint>(state_, rank);
}

void MemoryNetwork::stall(const Filter& filter, std::chrono::milliseconds time) {
  const std::scoped_lock lock(state_->mutex);
  state_->faults.push_back({.filter = filter, .stall = time});
}

void MemoryNetwork::fail(const Filter& filter, Stage stage) {
  const std::scoped_lock lock(state_->mutex);
  state_->faults.push_back({.filter = filter, .failure = stage});
}

void MemoryNetwork::await_fault() {
  std::unique_lock lock(state_->mutex);
  EXPECT_TRUE(state_->changed.wait_for(lock, std::chrono::seconds(30),
                                       [&] { return state_->fault_has_struck; }));
}

int MemoryNetwork::release() {
  const std::scoped_lock lock(state_->mutex);
  std::erase_if(state_->faults, [](const Fault& fault) { return !fault.failure; });
  int landed = 0;
  for (auto& [ends, route] : state_->routes) {
    for (const auto& leg : route.sends) leg->held_until = {};
    for (const auto& leg : route.receives) leg->held_until = {};
    landed += state_->deliver(route);
  }
  return landed;
}

}  // namespace instep::test
