// The members of a job under `instep run`.
#include "membership/membership.hpp"

#include "binding.hpp"

namespace instep::python {
namespace {

using detail::MemberIds;
using detail::Membership;

/// An object with `get(key)` and `create(key, bytes)`. It is only called with the GIL.
class PythonKeys final : public detail::KeyStore {
 public:
  explicit PythonKeys(py::object store) : store_(std::move(store)) {}

  std::optional<std::string> get(const std::string& key) override {
    return store_.attr("get")(key).cast<std::optional<std::string>>();
  }
  bool create(const std::string& key, const std::string& value) override {
    return store_.attr("create")(key, py::bytes(value)).cast<bool>();
  }

 private:
  py::object store_;
};

}  // namespace

void bind_membership(const py::module_& module) {
  py::class_<detail::View>(module, "View")
      .def_readonly("number", &detail::View::number)
      .def_readonly("generation", &detail::View::generation)
      .def_readonly("members", &detail::View::members)
      .def_readonly("newcomers", &detail::View::newcomers)
      .def_readonly("least_progress", &detail::View::least_progress)
      .def("commits", &detail::View::commits);
  py::class_<Membership>(module, "Membership")
      .def(py::init([](py::object store, std::string id) {
        return Membership(std::make_shared<PythonKeys>(std::move(store)), std::move(id));
      }))
      .def("view", &Membership::view)
      .def("latest", &Membership::latest)
      .def("note_gone", &Membership::note_gone)
      .def("how_gone", &Membership::how_gone)
      .def("has_ended", &Membership::has_ended)
      .def("request", &Membership::request)
      .def("candidates", [](Membership& self, const detail::View& view,
                            std::int64_t loop) { return self.candidates(view, loop); })
      .def("start", &Membership::start)
      .def("check_in",
           [](Membership& self, const detail::View& view, detail::CallProgress progress,
              MemberIds accused,
              std::int64_t loop) { self.check_in(view, {progress, std::move(accused), loop}); })
      .def("decide", &Membership::decide);
}

}  // namespace instep::python
