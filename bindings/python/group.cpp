// A group's calls, for Python's own use. Users' tensors mostly come by way of the torch adapter.
#include <cmath>

#include "binding.hpp"
#include "group/core.hpp"
#include "monitor/detached.hpp"

namespace instep::python {
namespace {

using detail::Access;

/// Guarded by the GIL.
std::optional<Timeout> job_timeout;

Op op_named(const std::string& name) {
  const auto* const found = std::ranges::find(detail::op_names, name);
  if (found == detail::op_names.end()) throw py::value_error("no reduction is called " + name);
  return static_cast<Op>(found - detail::op_names.begin());
}

std::vector<double> seconds_awaited(const Group& group) {
  detail::GroupState& state = Access::core(group).group_state();
  std::vector<double> seconds;
  for (const auto& peer : without_gil([&] { return state.states(state.everyone()); })) {
    seconds.push_back(peer.report ? peer.report->seconds_awaited : 0);
  }
  return seconds;
}

/// As plain bytes, in blocks of one size.
template <bool SendsBlocks>
void move_blocks(Group& group, py::handle input, py::handle output, std::string label) {
  const ConstView sent(input);
  const View received(output);
  const CallOptions options = options_for(std::move(label));
  without_gil([&] {
    if constexpr (SendsBlocks) {
      group.all_to_all(sent.bytes(), received.bytes(), options);
    } else {
      group.all_gather(sent.bytes(), received.bytes(), options);
    }
  });
}

/// Runs `wait` on a thread that is left behind if the group fails first.
void watch(const Group& group, py::object wait, std::string label) {
  const CallOptions options = options_for(std::move(label));
  const Shared shared = share(std::move(wait));
  without_gil([&] {
    const detail::Detached work([shared](const std::stop_token&) {
      const py::gil_scoped_acquire gil;
      (*shared)();
    });
    Access::core(group).await(work.bell(), [&] { return work.done(); }, options);
    if (work.error()) std::rethrow_exception(work.error());
  });
}

void bind_collectives(py::class_<Group>& group) {
  group
      .def("barrier",
           [](Group& self, std::string label) {
             const CallOptions options = options_for(std::move(label));
             without_gil([&] { self.barrier(options); });
           })
      .def("broadcast",
           [](Group& self, py::handle data, int root, std::string label) {
             const View view(data);
             const CallOptions options = options_for(std::move(label));
             without_gil([&] { self.broadcast(view.buffer(), root, options); });
           })
      .def("all_gather", move_blocks<false>)
      .def("all_to_all", move_blocks<true>)
      .def("all_reduce",
           [](Group& self, py::handle data, const std::string& op, std::string label) {
             const View view(data);
             const Op reduction = op_named(op);
             const CallOptions options = options_for(std::move(label));
             without_gil([&] { self.all_reduce(view.buffer(), reduction, options); });
           });
}

void bind_messages(py::class_<Group>& group) {
  group
      .def("send",
           [](Group& self, py::handle data, int destination, std::int64_t tag, std::string label) {
             const ConstView view(data);
             const CallOptions options = options_for(std::move(label));
             without_gil([&] { self.send(view.bytes(), destination, tag, options); });
           })
      .def("receive",
           [](Group& self, py::handle data, int source, std::int64_t tag, std::string label) {
             const View view(data);
             const CallOptions options = options_for(std::move(label));
             without_gil([&] { self.receive(view.bytes(), source, tag, options); });
           })
      .def("incoming_bytes", [](Group& self, int source, std::int64_t tag, std::string label) {
        const CallOptions options = options_for(std::move(label));
        return without_gil(
            [&] { return Access::core(self).probe({source}, tag, true, options).value().count; });
      });
}

}  // namespace

void bind_group(py::module_& module) {
  py::class_<Group> group(module, "Group");
  group.def_property_readonly("rank", &Group::rank)
      .def_property_readonly("size", &Group::size)
      .def_property_readonly("hosts",
                             [](const Group& self) { return Access::core(self).parts().hosts; })
      .def("watch", watch)
      .def("seconds_awaited", seconds_awaited)
      .def("abort",
           [](const Group& self, const std::string& how) { Access::core(self).abort(how); })
      .def("fail_with_mismatch",
           [](const Group& self, std::string message, std::vector<int> ranks) {
             Access::core(self).fail({.kind = detail::Failure::Kind::mismatch,
                                      .message = std::move(message),
                                      .ranks = std::move(ranks)});
           });
  bind_collectives(group);
  bind_messages(group);
  module.def("set_timeout", [](std::optional<double> seconds) {
    job_timeout = seconds ? std::optional(timeout_of(*seconds)) : std::nullopt;
  });
}

Timeout timeout_of(double seconds) {
  return Timeout(std::llround(std::ceil(std::min(seconds, 1e12) * 1000)));
}

CallOptions options_for(std::string label) {
  CallOptions options{std::source_location()};
  options.timeout = job_timeout.value_or(no_timeout);
  options.label = std::move(label);
  return options;
}

}  // namespace instep::python
