#include "ranks.hpp"

#include <gtest/gtest.h>

#include <cstdlib>
#include <thread>

#include "memory_network.hpp"
#include "memory_store.hpp"

namespace instep::test {

Placement dealt(int ranks, int hosts) {
  Placement placement;
  for (int rank = 0; rank < ranks; ++rank) placement.push_back(rank % hosts);
  return placement;
}

detail::JoinRequest request_for(detail::Position position, int host, const MemoryNetwork& network) {
  detail::JoinRequest request{.position = position,
                              .process_state = std::make_shared<detail::ProcessState>()};
  request.settings.host = std::to_string(host);
  request.open_network = [open = network.opener()](const auto& asked) {
    return open(asked.host.rank);
  };
  return request;
}

void run_ranks(const Placement& placement, const std::function<void(Group&)>& body) {
  run_ranks(placement, MemoryNetwork(), body);
}

void run_ranks(const Placement& placement, const MemoryNetwork& network,
               const std::function<void(Group&)>& body) {
  const auto store = std::make_shared<MemoryStore>();
  const auto size = static_cast<int>(placement.size());
  const auto rank_main = [&](int rank, int host) {
    SCOPED_TRACE("rank " + std::to_string(rank) + " of " + std::to_string(size));
    try {
      Group group = detail::join_by_store(store, request_for({rank, size}, host, network));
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
