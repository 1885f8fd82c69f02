#include "instep/work.hpp"

#include "group/core.hpp"

namespace instep {

Work::Work(std::shared_ptr<detail::Core> core, std::shared_ptr<detail::Task> task)
    : core_(std::move(core)), task_(std::move(task)) {}

Work& Work::operator=(Work&& other) noexcept {
  settle();
  task_ = std::move(other.task_);
  core_ = std::move(other.core_);
  waits_at_end_ = other.waits_at_end_;
  return *this;
}

Work::~Work() { settle(); }

void Work::settle() noexcept {
  if (!task_ || !waits_at_end_ || task_->done()) return;
  try {
    // The others may never make this call now, and the buffers are about to go.
    if (std::uncaught_exceptions() > 0) core_->abort("threw an exception during a pending call");
    wait();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): later calls report it.
  }
}

bool Work::done() const { return task_->done(); }

void Work::wait(std::optional<Timeout> timeout) const { core_->wait(*task_, timeout); }

int Work::source() const {
  if (!done()) throw std::logic_error("a receive has no source until it is done");
  return task_->source;
}

}  // namespace instep
