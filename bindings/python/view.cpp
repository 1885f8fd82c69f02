#include "binding.hpp"

namespace instep::python {

template <class Byte>
BasicView<Byte>::BasicView(py::handle object) {
  if (PyObject_CheckBuffer(object.ptr()) != 0) {
    owner_ = py::reinterpret_steal<py::object>(PyMemoryView_FromObject(object.ptr()));
    if (!owner_) throw py::error_already_set();
    const Py_buffer* const view = PyMemoryView_GET_BUFFER(owner_.ptr());
    if (PyBuffer_IsContiguous(view, 'C') == 0) throw py::value_error("an array is not contiguous");
    if (!std::is_const_v<Byte> && view->readonly != 0)
      throw py::value_error("an array is read-only");
    data_ = view->buf;
    count_ = static_cast<std::size_t>(view->len);
    return;
  }
  owner_ = py::reinterpret_borrow<py::object>(object);
  if (!object.attr("is_cpu").cast<bool>() || !object.attr("is_contiguous")().cast<bool>()) {
    throw py::value_error("a tensor is not contiguous, or not on the CPU");
  }
  const auto name = py::str(object.attr("dtype")).cast<std::string>();
  data_ = PyLong_AsVoidPtr(object.attr("data_ptr")().ptr());
  dtype_ = detail::dtype_named(name.substr(name.find('.') + 1)).value_or(DType::bytes);
  count_ = object.attr("nbytes").cast<std::size_t>() / size_of(dtype_);
  shape_ = object.attr("shape").cast<std::vector<std::int64_t>>();
}

template <class Byte>
void BasicView<Byte>::require(DType dtype) const {
  if (dtype != dtype_) {
    throw py::type_error("expected a tensor of " + std::string(name_of(dtype)) + ", not of " +
                         std::string(name_of(dtype_)));
  }
}

template class BasicView<std::byte>;
template class BasicView<const std::byte>;

}  // namespace instep::python
