// A group's calls, for Python's own use. Users' tensors mostly come by way of the torch adapter.
#include <cmath>

#include "binding.hpp"
#include "call/summary.hpp"
#include "coordination/counter.hpp"
#include "coordination/segments.hpp"
#include "group/core.hpp"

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

detail::Route route_of(const std::string& operation, int root, std::string label) {
  using enum detail::Operation;
  for (const auto known : {broadcast, gather, all_gather, scatter, all_to_all}) {
    if (detail::name_of(known) == operation) return {known, root, options_for(std::move(label))};
  }
  throw py::value_error("no operation is called " + operation);
}

/// Returns who failed, whether the terms differ, and whether any rank raised its flag.
std::tuple<std::vector<int>, bool, bool> vote(Group& group, std::string label, bool failed,
                                              const std::string& terms, bool flag) {
  const CallOptions options = options_for(std::move(label));
  const std::array<std::uint64_t, 2> mine{detail::hash_with(0, terms),
                                          (failed ? 1U : 0U) | (flag ? 2U : 0U)};
  std::vector<std::uint64_t> all(mine.size() * static_cast<std::size_t>(group.size()));
  without_gil([&] { group.all_gather(std::span(mine), std::span(all), options); });
  std::vector<int> failures;
  bool differ = false;
  for (std::size_t rank = 0; 2 * rank < all.size(); ++rank) {
    differ = differ || all[2 * rank] != mine[0];
    if ((all[(2 * rank) + 1] & 1U) != 0) failures.push_back(static_cast<int>(rank));
    flag = flag || (all[(2 * rank) + 1] & 2U) != 0;
  }
  return {failures, differ, flag};
}

py::list move_bytes(Group& group, const std::string& operation, int root, std::string label,
                    const std::vector<std::string_view>& sends) {
  const detail::Route route = route_of(operation, root, std::move(label));
  py::list received;
  for (std::string& bytes : without_gil([&] { return detail::move_bytes(group, route, sends); })) {
    received.append(py::bytes(std::exchange(bytes, {})));
  }
  return received;
}

void move_segments(Group& group, const std::string& operation, int root, std::string label,
                   const py::list& sends, const py::list& receives) {
  std::vector<std::vector<View>> views;
  const auto segments_of = [&](const py::list& lists) {
    std::vector<detail::Segments> all;
    for (const py::handle objects : lists) {
      all.emplace_back();
      for (const View& view : views.emplace_back(views_of(objects)))
        all.back().emplace_back(view.bytes());
    }
    return all;
  };
  const detail::Route route = route_of(operation, root, std::move(label));
  const auto outbound = segments_of(sends);
  const auto inbound = segments_of(receives);
  without_gil([&] { detail::move_segments(group, route, outbound, inbound); });
}

/// A message under way, which keeps its memory alive.
class Pending {
 public:
  Pending(Group& group, py::handle data, int destination, std::int64_t tag, std::string label)
      : view_(data) {
    const CallOptions options = options_for(std::move(label));
    work_ = without_gil([&] { return group.send_async(view_.bytes(), destination, tag, options); });
  }
  Pending(const Pending&) = delete;
  Pending& operator=(const Pending&) = delete;
  ~Pending() {
    detail::runtime().unlocked([&] { work_.reset(); });
  }

  [[nodiscard]] bool done() const { return work_.value().done(); }
  void wait() const {
    without_gil([&] { work_.value().wait(); });
  }

 private:
  View view_;
  std::optional<Work> work_;
};

void bind_collectives(py::class_<Group>& group) {
  group.def("vote", vote)
      .def("move_bytes", move_bytes)
      .def("move_segments", move_segments)
      .def("barrier",
           [](Group& self, std::string label) {
             const CallOptions options = options_for(std::move(label));
             without_gil([&] { self.barrier(options); });
           })
      .def("barrier_without_timeout",
           [](Group& self, std::string label) {
             const CallOptions options = options_for(std::move(label)).with_timeout(no_timeout);
             without_gil([&] { self.barrier(options); });
           })
      .def("broadcast",
           [](Group& self, py::handle data, int root, std::string label) {
             const View view(data);
             const CallOptions options = options_for(std::move(label));
             without_gil([&] { self.broadcast(view.buffer(), root, options); });
           })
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
             return std::make_unique<Pending>(self, data, destination, tag, std::move(label));
           })
      .def("receive",
           [](Group& self, py::handle data, int source, std::int64_t tag, std::string label) {
             const View view(data);
             const CallOptions options = options_for(std::move(label));
             without_gil([&] { self.receive(view.bytes(), source, tag, options); });
           })
      .def("probe", [](Group& self, const std::vector<int>& sources, std::int64_t tag,
                       bool blocking, std::string label) {
        const CallOptions options = options_for(std::move(label));
        const auto found =
            without_gil([&] { return Access::core(self).probe(sources, tag, blocking, options); });
        return found ? std::optional(std::pair(found->source, found->count)) : std::nullopt;
      });
}

void bind_counters(const py::module_& module) {
  const auto released = py::call_guard<py::gil_scoped_release>();
  py::class_<detail::Counter>(module, "Counter")
      .def(py::init([](const Group& group, int owner, std::string label) {
        const CallOptions options = options_for(std::move(label));
        return without_gil([&] { return detail::Counter(group, owner, options); });
      }))
      .def("add", &detail::Counter::add, released);
  py::class_<detail::WorkQueue>(module, "WorkQueue")
      .def(py::init([](const Group& group, std::int64_t count, int owner, std::string label) {
        const CallOptions options = options_for(std::move(label));
        return without_gil([&] { return detail::WorkQueue(group, count, owner, options); });
      }))
      .def("next", &detail::WorkQueue::next, released)
      .def("cancel", &detail::WorkQueue::cancel, released);
}

void bind(py::module_& module) {
  py::class_<Pending>(module, "Pending").def("done", &Pending::done).def("wait", &Pending::wait);
  py::class_<Group> group(module, "Group");
  group.def_property_readonly("rank", &Group::rank)
      .def_property_readonly("size", &Group::size)
      .def_property_readonly("hosts",
                             [](const Group& self) { return Access::core(self).parts().hosts; })
      .def_property_readonly("address",
                             [](const Group& self) { return Access::core(self).parts().address; })
      // The torch adapter is another library, and takes and gives a group by its address.
      .def("pointer", [](const Group& self) { return reinterpret_cast<std::intptr_t>(&self); })
      .def_static(
          "at",
          [](py::int_ pointer) { return *static_cast<Group*>(PyLong_AsVoidPtr(pointer.ptr())); })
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
  bind_counters(module);
  module.def("set_timeout", [](std::optional<double> seconds) {
    job_timeout = seconds ? std::optional(timeout_of(*seconds)) : std::nullopt;
  });
}

const Binder binder(bind);

}  // namespace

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
