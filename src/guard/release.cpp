#include "guard/release.hpp"

#include <cstdlib>
#include <thread>

#include "diagnosis/words.hpp"
#include "monitor/process_state.hpp"
#include "monitor/wait.hpp"

namespace instep::detail {

Release::Release(const Failure& cause, std::vector<std::shared_ptr<Tracker>> in_flight,
                 std::function<void()> abort_backends, Seconds grace) {
  std::promise<void> released;
  released_ = released.get_future();
  std::thread([error = cause.error(), in_flight = std::move(in_flight),
               abort_backends = std::move(abort_backends),
               released = std::move(released)]() mutable {
    ProcessState::mark_own_thread();
    {
      // Side by side: a future's callback may wait for the device that the abort frees.
      const std::jthread aborting(std::move(abort_backends));
      for (const auto& tracker : in_flight) tracker->cancel(error);
    }
    for (const auto& tracker : std::exchange(in_flight, {})) {
      while (!tracker->poll()) std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }
    released.set_value();
  }).detach();
  std::thread([released = released_, grace] {
    if (released.wait_for(grace) == std::future_status::ready) return;
    warn("the backend could not be aborted within " + duration_text(grace.count()) +
         " of that failure (INSTEP_ABORT_GRACE), so this process ends now");
    std::_Exit(EXIT_FAILURE);
  }).detach();
}

}  // namespace instep::detail
