// Making groups, ending them, and looking at them from outside.
#include "binding.hpp"
#include "bootstrap/join.hpp"
#include "bootstrap/launcher.hpp"
#include "kernels/kernels.hpp"
#include "os/cgroup.hpp"

namespace instep::python {
namespace {

using detail::Access;

/// torch adds a C++ backtrace.
std::string first_line_of(const py::error_already_set& error) {
  const auto text = py::str(error.value()).cast<std::string>();
  return text.substr(0, text.find('\n'));
}

/// An object with `set(key, bytes)`, and `get(key)` that returns None for a key not yet set.
class PythonStore final : public detail::Store {
 public:
  explicit PythonStore(py::object store) : store_(share(std::move(store))) {}

  void set(const std::string& key, const std::string& value) override {
    const py::gil_scoped_acquire gil;
    call("set", key, py::bytes(value));
  }
  std::optional<std::string> get(const std::string& key) override {
    const py::gil_scoped_acquire gil;
    return call("get", key).cast<std::optional<std::string>>();
  }

 private:
  py::object call(const char* method, const auto&... arguments) {
    try {
      return store_->attr(method)(arguments...);
    } catch (const py::error_already_set& error) {
      throw detail::StoreError(first_line_of(error));
    }
  }

  Shared store_;
};

Timeout job_timeout() { return options_for("").timeout.value_or(no_timeout); }

/// Holds no Python object, since a group may outlive the interpreter.
std::shared_ptr<detail::Network> open_network(const detail::NetworkRequest& request) {
  const py::gil_scoped_acquire gil;
  try {
    const py::object open = py::module_::import("instep._job.joining").attr("open_network");
    return Access::take_over(
        open(request.host.rank, request.host.size, request.address).cast<std::int64_t>());
  } catch (const py::error_already_set& error) {
    throw Error("Gloo could not be set up: " + first_line_of(error));
  }
}

/// `joiner` is the store, and has `prepare(spans_hosts)` and `needs_network` too.
Group join_by_store(const py::object& joiner, int rank, int size, std::string name,
                    std::optional<Group> parent, detail::Ranks job_ranks, std::string store_host,
                    std::optional<double> seconds) {
  const auto store = std::make_shared<PythonStore>(joiner);
  const Shared shared = share(joiner);
  const detail::JoinRequest request{
      .position = {rank, size},
      .options = {.name = std::move(name)},
      .join_timeout = seconds ? timeout_of(*seconds) : job_timeout(),
      .parent = std::move(parent),
      .parent_ranks = std::move(job_ranks),
      .store_host = std::move(store_host),
      .prepare =
          [shared](bool spans_hosts) {
            const py::gil_scoped_acquire gil;
            shared->attr("prepare")(spans_hosts);
          },
      .open_network = joiner.attr("needs_network").cast<bool>() ? open_network : nullptr};
  return without_gil([&] { return detail::join_by_store(store, request); });
}

void reach_store(const detail::Launch& launch, py::object connect) {
  const Timeout timeout = job_timeout();
  const Shared shared = share(std::move(connect));
  without_gil([&] {
    detail::reach_store(launch, timeout, [shared] {
      const py::gil_scoped_acquire gil;
      (*shared)();
    });
  });
}

py::dict status_of(const detail::Report& report) {
  using py::literals::operator""_a;
  py::list waits;
  for (const detail::WaitReport& wait : report.waits) {
    std::vector<int> ranks;
    ranks.reserve(wait.awaited.size());
    for (const detail::Identity& peer : wait.awaited) ranks.push_back(peer.job_rank);
    waits.append(py::dict("call"_a = py::bytes(wait.call), "group"_a = py::bytes(wait.group_name),
                          "site"_a = py::bytes(wait.site), "seconds"_a = wait.seconds,
                          "waits_for"_a = ranks,
                          "blocking"_a = wait.mode != detail::WaitMode::background));
  }
  return py::dict("job"_a = report.job, "rank"_a = report.identity.job_rank,
                  "world_size"_a = report.job_size, "pid"_a = report.pid, "waits"_a = waits,
                  "call"_a = py::bytes(report.last_call), "group"_a = py::bytes(report.last_group),
                  "seconds"_a = report.seconds_since_call,
                  "seconds_awaited"_a = report.seconds_awaited);
}

}  // namespace

void bind_bootstrap(py::module_& module) {
  py::class_<detail::Launch>(module, "Launch")
      .def_property_readonly("rank", [](const detail::Launch& self) { return self.position.rank; })
      .def_property_readonly("size", [](const detail::Launch& self) { return self.position.size; })
      .def_readonly("local_rank", &detail::Launch::local_rank)
      .def_property_readonly("store", [](const detail::Launch& self) {
        const auto& store = self.store;
        return store ? std::optional(std::tuple(store->host, store->port, store->served_here))
                     : std::nullopt;
      });
  module.def("reach_store", reach_store);
  module.def("handle_of", Access::handle_of);
  module.def("group_with", Access::group_with);
  module.def("read_launch", detail::read_launch);
  module.def("join_by_store", join_by_store);
  module.def("join_by_launcher", [] {
    const GroupOptions options{.timeout = job_timeout()};
    return without_gil([&] { return detail::join_by_launcher(options); });
  });
  module.def("close_all", Access::close_all);
  module.def("status", [] {
    py::list ranks;
    for (const auto& report : without_gil(detail::read_all_boards)) ranks.append(status_of(report));
    return ranks;
  });
  module.def("kernels",
             [] { return kernels::select(detail::Settings::from_environment().kernels).name; });
  module.def("machine", os::host_identity);
  module.def("usable_cores", [] { return os::usable_cores(); });
  module.def("is_stopped", [](int pid) { return os::ProcessHandle(pid, {}).stopped(); });
  module.attr("PROTOCOL_VERSION") = detail::protocol_version;
}

}  // namespace instep::python
