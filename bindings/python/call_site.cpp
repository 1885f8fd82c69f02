#include "call_site.hpp"

#include <frameobject.h>

#include "os/process.hpp"

namespace instep::python {
namespace {

/// Generated code may bring a new file name with each function.
constexpr std::size_t most_files = 4096;

/// Owns one of the interpreter's objects under its C type.
template <class Object>
using Owned = std::unique_ptr<Object, decltype([](Object* object) { Py_DECREF(object); })>;

std::string_view name_of(const PyCodeObject& code) {
  Py_ssize_t size = 0;
  const char* const text = PyUnicode_AsUTF8AndSize(code.co_name, &size);
  if (text == nullptr) throw py::error_already_set();
  return {text, static_cast<std::size_t>(size)};
}

}  // namespace

CallSites::CallSites(const py::object& helpers)
    : origin_of_(helpers.attr("origin_of")),
      runs_backward_(helpers.attr("runs_backward")),
      main_thread_(py::module_::import("threading").attr("main_thread")) {}

const CallSites::File& CallSites::file_at(PyObject* path) {
  if (const auto known = files_.find(path); known != files_.end()) return known->second;
  auto owned = py::reinterpret_borrow<py::object>(path);
  auto [origin, name] = origin_of_(owned).cast<std::pair<int, std::string>>();
  if (files_.size() >= most_files) files_.clear();
  return files_[path] = {std::move(owned), static_cast<Origin>(origin), std::move(name)};
}

void CallSites::search(PyThreadState* thread, detail::Site& site, Origin& best) {
  for (Owned<PyFrameObject> frame(PyThreadState_GetFrame(thread)); frame;
       frame.reset(PyFrame_GetBack(frame.get()))) {
    const Owned<PyCodeObject> code(PyFrame_GetCode(frame.get()));
    const File& file = file_at(code->co_filename);
    if (file.origin == Origin::plumbing && name_of(*code) == "backward") site.in_backward = true;
    if (file.origin >= best) continue;
    best = file.origin;
    const std::string_view function = name_of(*code);
    site.text.reserve(file.name.size() + function.size() + 16);
    site.text.assign(file.name).append(":").append(
        std::to_string(PyFrame_GetLineNumber(frame.get())));
    site.text.append(" in ").append(function);
    if (best == Origin::user) return;
  }
}

/// Null unless this thread runs a backward pass for another.
PyThreadState* CallSites::thread_in_backward() {
  if (os::on_main_thread() || !runs_backward_().cast<bool>()) return nullptr;
  PyThreadState* const own = PyThreadState_Get();
  PyThreadState* oldest = nullptr;  // The list starts with the newest.
  for (PyThreadState* thread = PyInterpreterState_ThreadHead(PyThreadState_GetInterpreter(own));
       thread != nullptr; thread = PyThreadState_Next(thread)) {
    const Owned<PyFrameObject> frame(thread == own ? nullptr : PyThreadState_GetFrame(thread));
    if (!frame) continue;
    if (name_of(*Owned<PyCodeObject>(PyFrame_GetCode(frame.get()))) == "_engine_run_backward") {
      oldest = thread;
    }
  }
  return oldest;
}

detail::Site CallSites::here() {
  detail::Site site;
  Origin best = Origin::plumbing;
  search(PyThreadState_Get(), site, best);
  if (best == Origin::user) return site;
  if (PyThreadState* const caller = thread_in_backward()) search(caller, site, best);
  return site;
}

bool CallSites::serves_main_thread() {
  const auto main = main_thread_().attr("ident").cast<unsigned long>();
  const PyThreadState* const caller = thread_in_backward();
  return caller != nullptr && caller->thread_id == main;
}

}  // namespace instep::python
