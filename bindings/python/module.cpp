// The module itself, and what the core needs to know about the interpreter.
#include <atomic>
#include <csignal>

#include "call_site.hpp"
#include "diagnosis/failure.hpp"
#include "instep/detail/runtime.hpp"
#include "os/process.hpp"

namespace instep::python {
namespace {

py::object helpers() { return py::module_::import("instep._comm.runtime"); }
py::object helper(const char* name) { return helpers().attr(name); }

/// The exception that a signal handler raised inside a wait. Only the main thread touches it.
std::optional<py::error_already_set>& raised_by_signal() {
  static auto* const raised = new std::optional<py::error_already_set>;
  return *raised;
}

void set_python_error(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const detail::Interrupted&) {
    if (auto raised = std::exchange(raised_by_signal(), std::nullopt)) {
      raised->restore();
    } else if (PyErr_CheckSignals() == 0) {
      PyErr_SetNone(PyExc_KeyboardInterrupt);
    }
  } catch (const Error& error) {
    // A message that was cut short may end in half a character.
    const py::object raised = helper("error_of")(static_cast<int>(detail::Failure::of(error).kind),
                                                 py::bytes(error.what()), error.ranks());
    PyErr_SetObject(py::type::of(raised).ptr(), raised.ptr());
  }
}

/// torch's bindings know nothing of instep's errors, but let this base class raise what it likes.
class TypedError final : public py::builtin_exception {
 public:
  TypedError(const char* message, std::exception_ptr cause)
      : py::builtin_exception(message), cause_(std::move(cause)) {}

  void set_error() const override { set_python_error(cause_); }

 private:
  std::exception_ptr cause_;
};

/// Python's handler only sets a flag for the main thread, which sees nothing while it waits on a
/// torch future. This one stands in front of it and counts.
class SigintCounter {
 public:
  static unsigned count() { return presses.load(std::memory_order_relaxed); }

  /// With the GIL. A handler of the user's own decides for itself what Ctrl-C means.
  static void install() {
    static std::chrono::nanoseconds next_look{};  // A system call costs as much as a small call.
    if (os::coarse_now() < next_look) return;
    next_look = os::coarse_now() + std::chrono::milliseconds(1);
    struct sigaction current{};
    ::sigaction(SIGINT, nullptr, &current);
    if (current.sa_handler == on_signal || (current.sa_flags & SA_SIGINFO) != 0 ||
        current.sa_handler == SIG_DFL || current.sa_handler == SIG_IGN ||
        !helper("sigint_raises")().cast<bool>()) {
      return;
    }
    // Relaxed: the system call below orders it before any run of the handler.
    next.store(std::exchange(current.sa_handler, on_signal), std::memory_order_relaxed);
    ::sigaction(SIGINT, &current, nullptr);
  }

 private:
  static void on_signal(int number) {
    next.load(std::memory_order_relaxed)(number);
    presses.fetch_add(1, std::memory_order_relaxed);  // Relaxed: only a change matters.
  }

  static inline std::atomic<unsigned> presses{0};
  static inline std::atomic<void (*)(int)> next{nullptr};
};

class Interpreter final : public detail::Runtime {
 public:
  /// Relaxed: the GIL, which every user takes next, does the ordering.
  void retire() { active_.store(false, std::memory_order_relaxed); }

  detail::Site site() override {
    return ask<detail::Site>([&] {
      SigintCounter::install();
      return sites_.here();
    });
  }

  bool interrupted() override {
    return ask<bool>([] {
      SigintCounter::install();
      if (PyErr_CheckSignals() == 0) return false;
      raised_by_signal().emplace();
      return true;
    });
  }

  bool holds_up_main_thread() override {
    return ask<bool>([&] { return sites_.serves_main_thread(); });
  }

  int threads() override {
    return ask<int>([] { return py::module_::import("_thread").attr("_count")().cast<int>() + 1; });
  }

  std::string current_error() override {
    return ask<std::string>([] { return helper("current_error")().cast<std::string>(); });
  }

  void unlocked(detail::FunctionRef<void()> action) override {
    if (Py_IsInitialized() == 0 || PyGILState_Check() == 0) return action();
    without_gil(action);
  }

  unsigned interrupts() override { return SigintCounter::count(); }

  std::exception_ptr translate(const std::exception_ptr& error) override {
    try {
      std::rethrow_exception(error);
    } catch (const Error& typed) {
      return std::make_exception_ptr(TypedError(typed.what(), error));
    } catch (const detail::Interrupted& typed) {
      return std::make_exception_ptr(TypedError(typed.what(), error));
    } catch (...) {
      return error;
    }
  }

  std::exception_ptr translate_here(const std::exception_ptr& error) override {
    const auto raised = ask<std::exception_ptr>([&] {
      set_python_error(error);
      return std::make_exception_ptr(py::error_already_set());
    });
    return raised ? raised : translate(error);
  }

 private:
  /// Gives the default on a thread that is not Python's, and once the interpreter is ending.
  template <class Answer, class Question>
  Answer ask(Question question) {
    if (!active_.load(std::memory_order_relaxed) || PyGILState_GetThisThreadState() == nullptr) {
      return {};
    }
    const py::gil_scoped_acquire gil;
    const py::error_scope pending;
    try {
      return question();
    } catch (const py::error_already_set& error) {
      // Signal handlers run wherever Python code does, so put Ctrl-C back for the wait to find.
      if (!error.matches(PyExc_KeyboardInterrupt)) {
        if (!os::on_main_thread()) throw;
        raised_by_signal() = error;  // torch's bindings could not restore it.
        throw detail::Interrupted();
      }
      PyErr_SetInterrupt();
      return {};
    }
  }

  std::atomic<bool> active_{true};
  CallSites sites_{helpers()};
};

}  // namespace
}  // namespace instep::python

PYBIND11_MODULE(_core, module) {
  using namespace instep::python;                    // NOLINT(google-build-using-namespace)
  static auto* const interpreter = new Interpreter;  // Never destroyed: threads may outlive Python.
  instep::detail::set_runtime(*interpreter);
  py::register_local_exception_translator(set_python_error);
  module.def("retire", [] { interpreter->retire(); });
  bind_group(module);
  bind_host(module);
  bind_bootstrap(module);
  bind_membership(module);
  bind_coordination(module);
  bind_rows(module);
  bind_data(module);
  bind_training(module);
  bind_tables(module);
  bind_active(module);
  bind_federated(module);
}
