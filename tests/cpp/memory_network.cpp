#include "memory_network.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <condition_variable>
#include <map>
#include <mutex>
#include <stdexcept>

#include "kernels/kernels.hpp"

namespace instep::test {
namespace {

using detail::Operation;
using detail::Transfer;

struct Leg {
  Transfer transfer;
  detail::Network::OnEnd on_end;
};

/// One transfer's legs, by host.
struct Collective {
  std::size_t hosts = 0;
  std::map<int, Leg> legs;
};

void copy_into(std::span<const std::byte> from, std::span<std::byte> to, std::size_t at) {
  ASSERT_LE(at + from.size(), to.size());
  if (from.data() != to.data()) std::ranges::copy(from, to.subspan(at).begin());
}

void reduce_into_first(const std::map<int, Leg>& legs) {
  const Transfer& first = legs.at(0).transfer;
  std::vector<const std::byte*> inputs;
  inputs.reserve(legs.size());
  for (const auto& [host, leg] : legs) inputs.push_back(leg.transfer.output.data());
  kernels::select("").reduce({.output = first.output.data(),
                              .inputs = inputs.data(),
                              .input_count = static_cast<int>(inputs.size()),
                              .count = first.output.size() / size_of(first.dtype),
                              .dtype = first.dtype,
                              .op = first.reduction,
                              .divisor = 1});
}

void land_on(int to, const std::map<int, Leg>& legs) {
  const Transfer& own = legs.at(to).transfer;
  if (own.operation == Operation::all_reduce || own.operation == Operation::broadcast) {
    ASSERT_EQ(legs.at(own.root).transfer.output.size(), own.output.size());
    return copy_into(legs.at(own.root).transfer.output, own.output, 0);
  }
  for (const auto& [from, leg] : legs) {
    const Transfer& theirs = leg.transfer;
    ASSERT_EQ(theirs.operation, own.operation);
    if (own.operation == Operation::all_gather) {
      ASSERT_EQ(theirs.input.size() * legs.size(), own.output.size());
      copy_into(theirs.input, own.output, theirs.input.size() * static_cast<std::size_t>(from));
      continue;
    }
    const auto sent = theirs.sent.at(static_cast<std::size_t>(to));
    const auto received = own.received.at(static_cast<std::size_t>(from));
    ASSERT_EQ(sent.size(), received.size());
    copy_into(sent, received, 0);
  }
}

}  // namespace

struct MemoryNetwork::State {
  struct Fault {
    int nth;
    int host;
    Stage stage;
  };

  std::mutex mutex;
  std::condition_variable changed;
  /// By the first host's address, and the transfer's number.
  std::map<std::pair<std::string, int>, Collective> pending;
  std::optional<int> stalls_from;
  std::optional<Fault> fault;
  bool fault_has_struck = false;
  int opened = 0;
  int closed = 0;

  /// Returns how many transfers have landed. Needs the lock.
  int deliver() {
    const std::size_t landed = std::erase_if(pending, [&](const auto& entry) {
      const auto& [hosts, legs] = entry.second;
      if (legs.size() < hosts) return false;
      if (stalls_from && entry.first.second >= *stalls_from) return !(fault_has_struck = true);
      if (legs.at(0).transfer.operation == Operation::all_reduce) reduce_into_first(legs);
      for (const auto& [host, leg] : legs) land_on(host, legs);
      for (const auto& [host, leg] : legs) leg.on_end(std::nullopt);
      return true;
    });
    changed.notify_all();
    return static_cast<int>(landed);
  }
};

class MemoryNetwork::End final : public detail::Network {
 public:
  End(std::shared_ptr<State> state, int host, int number)
      : state_(std::move(state)), host_(host), number_(number) {}
  End(const End&) = delete;
  End& operator=(const End&) = delete;
  ~End() override {
    const std::scoped_lock lock(state_->mutex);
    ++state_->closed;
  }

  std::string address() override { return std::to_string(number_); }
  void meet(const std::vector<std::string>& addresses) override { addresses_ = addresses; }

  void start(const Transfer& transfer, OnEnd on_end) override {
    const std::scoped_lock lock(state_->mutex);
    const int nth = started_++;
    if (const auto fault = state_->fault; fault && fault->nth == nth && fault->host == host_) {
      state_->fault_has_struck = true;
      state_->changed.notify_all();
      if (fault->stage == Stage::start) throw std::runtime_error(failure_text);
      return on_end(failure_text);
    }
    Collective& collective = state_->pending[{addresses_.at(0), nth}];
    collective.hosts = addresses_.size();
    collective.legs.emplace(host_, Leg{transfer, std::move(on_end)});
    state_->deliver();
  }

  [[nodiscard]] bool can_borrow() const override { return started_ > 0; }

  void stop() override {
    const std::scoped_lock lock(state_->mutex);
    for (auto& [key, collective] : state_->pending) {
      const auto own = collective.legs.find(host_);
      if (own == collective.legs.end() || key.first != addresses_.at(0)) continue;
      if (own->second.transfer.is_lent) collective.legs.extract(own).mapped().on_end("stopped");
    }
  }

 private:
  std::shared_ptr<State> state_;
  int host_;
  int number_;
  std::vector<std::string> addresses_;
  int started_ = 0;
};

MemoryNetwork::MemoryNetwork() : state_(std::make_shared<State>()) {}

MemoryNetwork::~MemoryNetwork() {
  const std::scoped_lock lock(state_->mutex);
  for (const auto& [key, collective] : std::exchange(state_->pending, {})) {
    for (const auto& [host, leg] : collective.legs) leg.on_end("the test's network is gone");
  }
}

std::function<std::shared_ptr<detail::Network>(int)> MemoryNetwork::opener() const {
  return [state = state_](int host) {
    const std::scoped_lock lock(state->mutex);
    return std::make_shared<End>(state, host, state->opened++);
  };
}

int MemoryNetwork::opened() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->opened;
}

int MemoryNetwork::still_open() const {
  const std::scoped_lock lock(state_->mutex);
  return state_->opened - state_->closed;
}

void MemoryNetwork::stall(int nth) {
  const std::scoped_lock lock(state_->mutex);
  state_->stalls_from = nth;
}

void MemoryNetwork::fail(int nth, int host, Stage stage) {
  const std::scoped_lock lock(state_->mutex);
  state_->fault = {nth, host, stage};
}

void MemoryNetwork::await_fault() {
  std::unique_lock lock(state_->mutex);
  EXPECT_TRUE(state_->changed.wait_for(lock, std::chrono::seconds(30),
                                       [&] { return state_->fault_has_struck; }));
}

int MemoryNetwork::release() {
  const std::scoped_lock lock(state_->mutex);
  state_->stalls_from.reset();
  return state_->deliver();
}

}  // namespace instep::test
