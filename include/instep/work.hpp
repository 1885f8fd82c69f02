// The handle of an asynchronous call.
#pragma once

#include <memory>
#include <optional>

#include "instep/options.hpp"

namespace instep {

namespace detail {
class Core;
class Task;
struct Access;
}  // namespace detail

/// An asynchronous call. Its buffers must stay alive and untouched until it is done, so the
/// destructor waits; during stack unwinding it ends the group first.
class [[nodiscard]] Work {
 public:
  Work(std::shared_ptr<detail::Core> core, std::shared_ptr<detail::Task> task);
  Work(Work&&) noexcept = default;
  Work& operator=(Work&& other) noexcept;
  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;
  ~Work();

  /// Whether the call has ended, well or not. Never waits.
  [[nodiscard]] bool done() const;

  /// Returns when the call has ended, and throws its error if it has one.
  void wait(std::optional<Timeout> timeout = std::nullopt) const;

  /// The sender of a finished receive.
  [[nodiscard]] int source() const;

 private:
  friend struct detail::Access;
  void settle() noexcept;

  std::shared_ptr<detail::Core> core_;
  std::shared_ptr<detail::Task> task_;
  bool waits_at_end_ = true;
};

}  // namespace instep
