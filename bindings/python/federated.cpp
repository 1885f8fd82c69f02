// The arithmetic and the messages of federated learning.
#include <deque>
#include <functional>

#include "binding.hpp"
#include "federated/flat.hpp"
#include "federated/model_server.hpp"
#include "federated/privacy.hpp"
#include "federated/push_sum.hpp"
#include "federated/robust.hpp"

namespace instep::python {
namespace {

namespace flat = detail::flat;

/// The memory of a list of tensors.
struct Views {
  explicit Views(py::handle objects) {
    for (const py::handle object : objects) tensors.push_back(held.emplace_back(object).buffer());
  }

  std::deque<View> held;
  std::vector<Buffer> tensors;
};

/// Runs `action` on the memory of a list of tensors, without the GIL.
template <class Action>
auto on_tensors(py::handle objects, Action action) {
  const Views views(objects);
  return without_gil([&] { return action(flat::Tensors(views.tensors)); });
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
}

void bind_sums(const py::module_& module) {
  using detail::ReproducibleSum;
  py::class_<ReproducibleSum>(module, "ReproducibleSum")
      .def(py::init([](py::handle room) { return ReproducibleSum(vector_of(room)); }),
           py::keep_alive<1, 2>())
      .def("reset", &ReproducibleSum::reset, py::call_guard<py::gil_scoped_release>())
      .def("add",
           [](ReproducibleSum& self, py::handle objects, double weight) {
             on_tensors(objects, [&](auto all) { self.add(all, weight); });
           })
      .def("add_clipped",
           [](ReproducibleSum& self, py::handle objects, py::handle vector, double clip) {
             const std::span<double> before = vector_of(vector);
             on_tensors(objects, [&](auto all) { detail::add_clipped(self, all, before, clip); });
           })
      .def("finish", [](ReproducibleSum& self, Group& group) {
        const CallOptions options = options_for("rounds()");
        without_gil([&] { self.finish(group, options); });
      });
}

/// Runs `action(cohort, options)` without the GIL.
template <class Action>
auto on_cohort(py::handle models, std::vector<std::size_t> counts, std::size_t length,
               Action action) {
  std::deque<Views> views;
  detail::Cohort cohort{{}, std::move(counts), length};
  for (const py::handle model : models) cohort.own.emplace_back(views.emplace_back(model).tensors);
  const CallOptions options = options_for("rounds()");
  return without_gil([&] { return action(cohort, options); });
}

void bind_robust(py::module_& module) {
  module.def("trimmed_mean", [](Group& group, py::handle models, std::vector<std::size_t> counts,
                                std::size_t cut, py::handle vector) {
    const std::span<double> result = vector_of(vector);
    on_cohort(models, std::move(counts), result.size(),
              [&](const auto& cohort, const auto& options) {
                detail::trimmed_mean(group, cohort, cut, result, options);
              });
  });
  module.def("krum_scores", [](Group& group, py::handle models, std::vector<std::size_t> counts,
                               std::size_t length, std::size_t neighbours) {
    return on_cohort(models, std::move(counts), length,
                     [&](const auto& cohort, const auto& options) {
                       return detail::krum_scores(group, cohort, neighbours, options);
                     });
  });
}

/// A field of each client.
template <auto field>
auto column_of(const detail::Ledger& ledger) {
  py::list values;
  for (const auto& client : ledger.clients) values.append(client.*field);
  return values;
}

void bind_ledger(const py::module_& module) {
  using detail::Ledger;
  using Kind = detail::UpdateRule::Kind;
  py::enum_<Kind>(module, "UpdateKind")
      .value("mix", Kind::mix)
      .value("buffer", Kind::buffer)
      .value("latest", Kind::latest);
  py::class_<Ledger>(module, "Ledger")
      .def(py::init([](py::handle start, Kind kind, std::int64_t buffer, double rate,
                       double exponent, std::size_t parameters,
                       const std::vector<std::int64_t>& turns, std::int64_t count) {
        Ledger ledger{{vector_of(start), {kind, buffer, rate, exponent, parameters}}, {}, count};
        for (const std::int64_t each : turns) ledger.clients.emplace_back().turns = each;
        return ledger;
      }))
      .def_readonly("count", &Ledger::count)
      .def("turns", column_of<&Ledger::Client::turns>)
      .def("updates", column_of<&Ledger::Client::updates>)
      .def("weights", column_of<&Ledger::Client::weight>)
      .def("state",
           [](const Ledger& self, std::size_t client) {
             const auto& state = self.clients.at(client).state;
             return state ? py::bytes(*state) : py::bytes();
           })
      .def("read_model",
           [](const Ledger& self, py::handle vector) {
             detail::copy_model(self.model.snapshot(), vector_of(vector));
           })
      .def("read_latest",
           [](const Ledger& self, std::int64_t client, py::handle vector) {
             const auto found = self.model.latest().find(client);
             if (found == self.model.latest().end()) return 0.0;
             detail::copy_model(found->second.values, vector_of(vector));
             return found->second.weight;
           })
      .def("set_latest", [](Ledger& self, std::int64_t client, py::handle vector, double weight) {
        self.model.set_latest(client, vector_of(vector), weight);
      });
}

/// Runs `submit(self, submission, model)` without the GIL.
template <class Keeper, auto submit>
auto submit_to(Keeper& self, py::handle update, double weight, std::int64_t version,
               std::int64_t client, std::string_view state, py::handle model) {
  const detail::Submission submission{vector_of(update), weight, version, client, state};
  const std::span<double> newest = vector_of(model);
  const detail::Receipt got =
      without_gil([&] { return std::invoke(submit, self, submission, newest); });
  return py::make_tuple(got.number, got.staleness, got.version, got.late, got.over, got.lost);
}

void bind_asynchronous(const py::module_& module) {
  using detail::ModelServer;
  using detail::RunChannel;
  py::class_<RunChannel>(module, "RunChannel")
      .def(py::init([](const Group& group, std::int64_t tag) {
        return RunChannel{group, tag, options_for("asynchronous()")};
      }))
      .def("submit", submit_to<RunChannel, &detail::submit_update>)
      .def("leave", detail::leave_run, py::call_guard<py::gil_scoped_release>());
  py::class_<ModelServer>(module, "ModelServer")
      .def(py::init<RunChannel, detail::Ledger, std::int64_t>())
      .def("submit", submit_to<ModelServer, &ModelServer::submit>)
      .def("drop", &ModelServer::drop, py::call_guard<py::gil_scoped_release>())
      .def("ledger", &ModelServer::ledger, py::call_guard<py::gil_scoped_release>())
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
      .def(py::init([](const Group& group, const std::vector<int>& hops,
                       std::vector<double> samples, std::size_t parameters, std::int64_t share_tag,
                       std::int64_t receipt_tag, std::int64_t notice_tag) {
        return std::make_unique<PushSum>(group, hops, std::move(samples), parameters,
                                         PushSum::Tags{share_tag, receipt_tag, notice_tag},
                                         options_for("Gossip()"));
      }))
      .def("start_from", on_model<&PushSum::start_from>)
      .def("find_diverged", on_model<&PushSum::find_diverged>)
      .def("step", on_model<&PushSum::step>)
      .def("give_notice", &PushSum::give_notice, py::call_guard<py::gil_scoped_release>())
      .def("finish", on_model<&PushSum::finish>)
      .def("weight", &PushSum::weight);
}

}  // namespace

void bind_federated(py::module_& module) {
  bind_arithmetic(module);
  bind_sums(module);
  bind_robust(module);
  bind_ledger(module);
  bind_asynchronous(module);
  bind_gossip(module);
}

}  // namespace instep::python
