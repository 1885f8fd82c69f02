// What the core needs from a language that embeds it.
#pragma once

#include <exception>
#include <string>

#include "instep/detail/function_ref.hpp"

namespace instep::detail {

/// The place in the user's program that made a call.
struct Site {
  std::string text;
  bool in_backward = false;
};

/// Thrown out of a wait that the user interrupted.
class Interrupted : public std::exception {
 public:
  [[nodiscard]] const char* what() const noexcept override { return "interrupted"; }
};

/// The defaults suit a plain C++ program. All but the last three run on the user's threads only.
class Runtime {
 public:
  Runtime() = default;
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;
  virtual ~Runtime() = default;

  /// Where this thread is. An empty text leaves it to std::source_location.
  virtual Site site() { return {}; }
  /// Runs pending signal handlers, and tells whether one of them raised.
  virtual bool interrupted() { return false; }
  /// Whether the main thread is waiting for this one, and so can run no signal handler.
  virtual bool holds_up_main_thread() { return false; }
  /// The language's live threads, any of which might yet make a call.
  virtual int threads() { return 0; }
  /// The error that this thread is unwinding from, if any.
  virtual std::string current_error() { return {}; }
  /// Runs `action` without the interpreter's lock, which the threads that it joins may need.
  virtual void unlocked(FunctionRef<void()> action) { action(); }
  /// Counts presses of Ctrl-C, for waits that are not on the user's thread.
  virtual unsigned interrupts() { return 0; }
  /// The form in which `error` reaches the user with its type.
  virtual std::exception_ptr translate(const std::exception_ptr& error) { return error; }
  /// The same for an error that this thread throws at once out of a tensor's method, which torch
  /// binds by other means than its process groups.
  virtual std::exception_ptr translate_here(const std::exception_ptr& error) { return error; }
};

Runtime& runtime();
/// `embedding` must live until the process ends.
void set_runtime(Runtime& embedding);

}  // namespace instep::detail
