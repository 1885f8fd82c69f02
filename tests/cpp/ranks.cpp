#include "ranks.hpp"

#include <gtest/gtest.h>

#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include "memory_store.hpp"

namespace instep::test {
namespace {

/// Stands in for Gloo, which needs torch. Like it, a receive whose send never comes never ends.
class MemoryNetwork final : public detail::Network {
 public:
  struct Wires {
    std::mutex mutex;
    std::condition_variable changed;
    std::map<std::array<int, 3>, std::deque<std::vector<std::byte>>> sent;
  };

  MemoryNetwork(std::shared_ptr<Wires> wires, int rank) : wires_(std::move(wires)), rank_(rank) {}

  Finish start_send(std::span<std::byte> data, int peer, int lane) override {
    const std::scoped_lock lock(wires_->mutex);
    wires_->sent[{rank_, peer, lane}].emplace_back(data.begin(), data.end());
    wires_->changed.notify_all();
    return [] {};
  }

  Finish start_receive(std::span<std::byte> data, int peer, int lane) override {
    return [this, data, peer, lane] {
      std::unique_lock lock(wires_->mutex);
      auto& queue = wires_->sent[{peer, rank_, lane}];
      wires_->changed.wait(lock, [&] { return !queue.empty(); });
      ASSERT_EQ(queue.front().size(), data.size());
      std::ranges::copy(queue.front(), data.begin());
      queue.pop_front();
    };
  }

 private:
  std::shared_ptr<Wires> wires_;
  int rank_;
};

}  // namespace

Placement dealt(int ranks, int hosts) {
  Placement placement;
  for (int rank = 0; rank < ranks; ++rank) placement.push_back(rank % hosts);
  return placement;
}

void run_ranks(const Placement& placement, const std::function<void(Group&)>& body) {
  MemoryStore store;
  const auto wires = std::make_shared<MemoryNetwork::Wires>();
  const auto size = static_cast<int>(placement.size());
  const auto rank_main = [&](int rank, int host) {
    SCOPED_TRACE("rank " + std::to_string(rank) + " of " + std::to_string(size));
    try {
      detail::JoinRequest request{.position = {rank, size},
                                  .process_state = std::make_shared<detail::ProcessState>()};
      request.settings.host = std::to_string(host);
      Group group = detail::join_by_store(store, request);
      detail::Access::attach(group, std::make_shared<MemoryNetwork>(wires, rank));
      group.barrier();
      body(group);
    } catch (const std::exception& error) {
      ADD_FAILURE() << error.what();
    }
  };
  std::vector<std::jthread> threads;
  threads.reserve(placement.size());
  for (int rank = 0; const int host : placement) threads.emplace_back(rank_main, rank++, host);
}

// NOLINTBEGIN(concurrency-mt-unsafe): no other thread runs.
Setting::Setting(std::string name, const std::string& value)
    : name_(std::move(name)), earlier_(detail::variable(name_.c_str())) {
  ::setenv(name_.c_str(), value.c_str(), 1);
}

Setting::~Setting() {
  if (earlier_) {
    ::setenv(name_.c_str(), earlier_->c_str(), 1);
  } else {
    ::unsetenv(name_.c_str());
  }
}
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace instep::test
