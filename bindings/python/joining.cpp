// Making groups, ending them, and looking at them from outside.
#include "binding.hpp"
#include "bootstrap/join.hpp"
#include "bootstrap/launcher.hpp"
#include "kernels/kernels.hpp"

namespace instep::python {
namespace {

using detail::Access;

/// An object with `set(key, bytes)`, and `get(key)` that returns None for a key not yet set.
class PythonStore final : public detail::Store {
 public:
  explicit PythonStore(py::object store) : store_(std::move(store)) {}

  void set(const std::string& key, const std::string& value) override {
    const py::gil_scoped_acquire gil;
    store_.attr("set")(key, py::bytes(value));
  }

  std::optional<std::string> get(const std::string& key) override {
    const py::gil_scoped_acquire gil;
    return store_.attr("get")(key).cast<std::optional<std::string>>();
  }

 private:
  py::object store_;
};

/// Guarded by the GIL.
std::vector<std::weak_ptr<detail::Core>>& open_groups() {
  static auto* const groups = new std::vector<std::weak_ptr<detail::Core>>;
  return *groups;
}

Group remembered(Group group) {
  std::erase_if(open_groups(), [](const auto& core) { return core.expired(); });
  open_groups().push_back(Access::core(group).weak_from_this());
  return group;
}

Group join_by_store(py::object store, int rank, int size, std::string name,
                    std::optional<Group> parent, detail::Ranks job_ranks, std::string store_host,
                    std::optional<double> seconds) {
  PythonStore adapter(std::move(store));
  const detail::JoinRequest request{
      .position = {rank, size},
      .options = {.name = std::move(name)},
      .patience = seconds ? timeout_of(*seconds) : options_for("").timeout,
      .parent = std::move(parent),
      .parent_ranks = std::move(job_ranks),
      .store_host = std::move(store_host)};
  return remembered(without_gil([&] { return detail::join_by_store(adapter, request); }));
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
                  "seconds"_a = report.seconds_since_call);
}

void bind(py::module_& module) {
  py::class_<detail::Launch>(module, "Launch")
      .def_property_readonly("rank", [](const detail::Launch& self) { return self.position.rank; })
      .def_property_readonly("size", [](const detail::Launch& self) { return self.position.size; })
      .def_readonly("local_rank", &detail::Launch::local_rank)
      .def_readonly("spans_hosts", &detail::Launch::spans_hosts);
  module.def("read_launch", detail::read_launch);
  module.def("join_by_store", join_by_store);
  module.def("join_by_launcher", [] {
    const GroupOptions options{.timeout = options_for("").timeout.value_or(no_timeout)};
    return remembered(without_gil([&] { return detail::join_by_launcher(options); }));
  });
  module.def("close_all", [] {
    for (auto groups = std::exchange(open_groups(), {}); !groups.empty(); groups.pop_back()) {
      if (auto core = groups.back().lock()) Access::close(Group(std::move(core)));
    }
  });
  module.def("status", [] {
    py::list ranks;
    for (const auto& report : without_gil(detail::read_all_boards)) ranks.append(status_of(report));
    return ranks;
  });
  module.def("kernels",
             [] { return kernels::select(detail::Settings::from_environment().kernels).name; });
  module.def("is_stopped", [](int pid) { return os::ProcessHandle(pid, {}).stopped(); });
  module.attr("PROTOCOL_VERSION") = detail::protocol_version;
}

const Binder binder(bind);

}  // namespace
}  // namespace instep::python
