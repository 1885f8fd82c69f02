// What every part of the Python module uses.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <span>
#include <string>
#include <vector>

#include "instep/group.hpp"

namespace instep::python {

namespace py = pybind11;

// Each adds the calls of one folder of src/ to `instep._core`.
void bind_group(py::module_& module);
void bind_host(py::module_& module);
void bind_bootstrap(py::module_& module);
void bind_membership(const py::module_& module);
void bind_coordination(py::module_& module);
void bind_rows(py::module_& module);
void bind_data(py::module_& module);
void bind_training(py::module_& module);
void bind_tables(py::module_& module);
void bind_active(py::module_& module);
void bind_federated(py::module_& module);

Timeout timeout_of(double seconds);

/// The options of a call from Python: its name in errors, and the timeout of `instep.init`.
CallOptions options_for(std::string label);

/// The memory of a contiguous CPU tensor, or of bytes or anything else with a buffer. Make and
/// destroy it with the GIL; use it without.
template <class Byte>
class BasicView {
 public:
  explicit BasicView(py::handle object);

  /// A tensor has its dtype and shape; anything else is DType::bytes.
  [[nodiscard]] BasicBuffer<Byte> buffer() const { return {data_, count_, dtype_, shape_}; }
  [[nodiscard]] std::span<Byte> bytes() const { return {buffer().data, buffer().bytes()}; }

  /// Throws TypeError unless this is a tensor of T.
  template <class T>
  [[nodiscard]] auto as() const {
    require(dtype_of<T>());
    using Element = std::conditional_t<std::is_const_v<Byte>, const T, T>;
    return std::span(static_cast<Element*>(data_), count_);
  }

 private:
  void require(DType dtype) const;

  py::object owner_;
  BasicBuffer<Byte>::Void* data_ = nullptr;
  std::size_t count_ = 0;
  DType dtype_ = DType::bytes;
  std::vector<std::int64_t> shape_;
};

/// Refuses a read-only buffer.
using View = BasicView<std::byte>;
using ConstView = BasicView<const std::byte>;

/// A Python object for a thread that may hold the last reference, and starts without the GIL.
using Shared = std::shared_ptr<const py::object>;

inline Shared share(py::object object) {
  return {new py::object(std::move(object)), [](const py::object* last) {
            const py::gil_scoped_acquire gil;
            delete last;
          }};
}

/// Runs `action`, which must not touch Python objects, without the GIL. Every call that can wait
/// goes through this.
template <class Action>
auto without_gil(Action action) {
  const py::gil_scoped_release release;
  return action();
}

}  // namespace instep::python
