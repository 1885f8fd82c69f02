// Finds the user's line among the interpreter's frames. The guard asks at every call.
#pragma once

#include <unordered_map>

#include "binding.hpp"
#include "instep/detail/runtime.hpp"

namespace instep::python {

/// Use it with the GIL.
class CallSites {
 public:
  /// `helpers` is instep._support.runtime.
  explicit CallSites(const py::object& helpers);

  /// The user's innermost frame, or else a library's. On one of autograd's threads, that is in the
  /// thread that called backward().
  detail::Site here();
  /// Whether this is one of autograd's threads, and the main thread is waiting for it.
  bool serves_main_thread();

 private:
  enum class Origin : std::uint8_t { user, library, plumbing };  // As in runtime.py.

  struct File {
    py::object path;  // Keeps its address from being reused.
    Origin origin;
    std::string name;
  };

  const File& file_at(PyObject* path);
  void search(PyThreadState* thread, detail::Site& site, Origin& best);
  PyThreadState* thread_in_backward();

  py::object origin_of_;
  py::object runs_backward_;
  py::object main_thread_;
  std::unordered_map<PyObject*, File> files_;
};

}  // namespace instep::python
