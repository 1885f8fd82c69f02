#include "monitor/detached.hpp"

#include <condition_variable>
#include <mutex>

#include "diagnosis/patience.hpp"
#include "monitor/process_state.hpp"

namespace instep::detail {

Detached::Detached(std::function<void(const std::stop_token&)> work)
    : thread_([shared = shared_, work = std::move(work)](const std::stop_token& stop) mutable {
        ProcessState::mark_own_thread();
        try {
          work(stop);
        } catch (const std::exception&) {  // Not `...`: Python ends a thread by unwinding it.
          shared->error = std::current_exception();
        }
        work = nullptr;
        shared->done.store(true, std::memory_order_release);  // See done().
        shared->bell.ring();
      }) {}

Detached::~Detached() {
  thread_.request_stop();
  const auto deadline = std::chrono::steady_clock::now() + patience::for_a_stop;
  for (auto ticket = bell().arm(); !done() && std::chrono::steady_clock::now() < deadline;
       ticket = bell().arm()) {
    bell().sleep(ticket, patience::for_a_stop);
  }
  if (!done()) thread_.detach();
}

bool Detached::pause(const std::stop_token& stop, std::chrono::nanoseconds time) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, stop, time, [] { return false; });
  return !stop.stop_requested();
}

}  // namespace instep::detail
