// The arithmetic and the messages of federated learning.
#include <deque>

#include "binding.hpp"
#include "federated/flat.hpp"
#include "federated/model_server.hpp"
#include "federated/push_sum.hpp"

namespace instep::python {
namespace {

namespace flat = detail::flat;

/// Runs `action` on the memory of a list of tensors, without the GIL.
template <class Action>
auto on_tensors(py::handle objects, Action action) {
  std::deque<View> views;
  std::vector<Buffer> tensors;
  for (const py::handle object : objects) tensors.push_back(views.emplace_back(object).buffer());
  return without_gil([&] { return action(flat::Tensors(tensors)); });
}

/// The caller holds the tensor for the length of the call.
std::span<double> vector_of(py::handle tensor) { return View(tensor).as<double>(); }

void bind_arithmetic(py::module_& module) {
  module.def("read_flat", [](py::handle objects, py::handle vector) {
    on_tensors(objects, [values = vector_of(vector)](auto all) { flat::read(all, values); });
  });
  module.def("write_flat", [](py::handle vector, py::handle objects) {
    on_tensors(objects, [values = vector_of(vector)](auto all) { flat::write(values, all); });
  });
  module.def("accumulate", [](py::handle objects, double weight, py::handle vector) {
    on_tensors(objects,
               [weight, sum = vector_of(vector)](auto all) { flat::accumulate(all, weight, sum); });
  });
  module.def("find_diverged", [](py::handle objects, py::handle vector) {
    const auto before = vector.is_none() ? std::span<double>() : vector_of(vector);
    return on_tensors(objects, [&](auto all) { return flat::find_diverged(all, before); });
  });
  module.def("find_unfit", [](py::handle objects, std::size_t parameters) {
    return on_tensors(objects, [&](auto all) { return flat::find_unfit(all, parameters); });
  });
  module.def("total_weight", [](Group& group, double weight) {
    const CallOptions options = options_for("average()");
    return without_gil([&] { return flat::total_weight(group, {}, weight, options); });
  });
  module.def("average", [](Group& group, py::handle objects, double weight) {
    const CallOptions options = options_for("average()");
    on_tensors(objects, [&](auto all) { flat::average(group, all, weight, options); });
  });
  module.def("sum_on_root", [](Group& group, py::handle vector, std::string label) {
    const std::span<double> values = vector_of(vector);
    const CallOptions options = options_for(std::move(label));
    without_gil([&] { group.reduce(values, Op::sum, 0, options); });
  });
}

/// Runs `submit(submission, model)` without the GIL.
template <class Submit>
auto submit_with(Submit submit, py::handle update, double weight, std::int64_t version,
                 py::handle model) {
  const detail::Submission submission{vector_of(update), weight, version};
  const std::span<double> newest = vector_of(model);
  const detail::Receipt got = without_gil([&] { return submit(submission, newest); });
  return py::make_tuple(got.number, got.staleness, got.version, got.late, got.over, got.lost);
}

void bind_asynchronous(const py::module_& module) {
  using detail::ModelServer;
  using detail::RunChannel;
  py::class_<RunChannel>(module, "RunChannel")
      .def(py::init([](const Group& group, std::int64_t tag) {
        return RunChannel{group, tag, options_for("asynchronous()")};
      }))
      .def("submit",
           [](RunChannel& self, py::handle update, double weight, std::int64_t version,
              py::handle model) {
             return submit_with(std::bind_front(detail::submit_update, std::ref(self)), update,
                                weight, version, model);
           })
      .def("leave", detail::leave_run, py::call_guard<py::gil_scoped_release>());
  py::class_<ModelServer>(module, "ModelServer")
      .def(py::init([](const RunChannel& channel, py::handle start, std::int64_t buffer,
                       double rate, double exponent, std::size_t parameters, std::int64_t updates) {
        const detail::UpdateRule rule{buffer, rate, exponent, parameters};
        return std::make_unique<ModelServer>(channel, vector_of(start), rule, updates);
      }))
      .def("submit",
           [](ModelServer& self, py::handle update, double weight, std::int64_t version,
              py::handle model) {
             return submit_with(std::bind_front(&ModelServer::submit, &self), update, weight,
                                version, model);
           })
      .def("finish", [](ModelServer& self, py::handle model) {
        const std::span<double> last = vector_of(model);
        const ModelServer::Ending ending = without_gil([&] { return self.finish(last); });
        return py::make_tuple(ending.lost, ending.starved);
      });
}

template <auto method>
auto on_model(detail::PushSum& self, py::handle objects) {
  return on_tensors(objects, std::bind_front(method, &self));
}

void bind_gossip(const py::module_& module) {
  using detail::PushSum;
  py::class_<PushSum>(module, "PushSum")
      .def(py::init([](const Group& group, const std::vector<int>& hops, std::size_t parameters,
                       std::int64_t share_tag, std::int64_t receipt_tag) {
        return std::make_unique<PushSum>(group, hops, parameters, share_tag, receipt_tag,
                                         options_for("Gossip()"));
      }))
      .def("start_from", on_model<&PushSum::start_from>)
      .def("find_diverged", on_model<&PushSum::find_diverged>)
      .def("step", on_model<&PushSum::step>)
      .def("finish", on_model<&PushSum::finish>)
      .def("weight", &PushSum::weight);
}

}  // namespace

void bind_federated(py::module_& module) {
  bind_arithmetic(module);
  bind_asynchronous(module);
  bind_gossip(module);
}

}  // namespace instep::python
