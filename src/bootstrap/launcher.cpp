#include "bootstrap/launcher.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <stdexcept>

#include "call/settings.hpp"
#include "os/local_socket.hpp"
#include "os/process.hpp"

namespace instep::detail {
namespace {

struct Launcher {
  const char* rank;
  const char* size;
  const char* local_rank;
  const char* local_size;
  std::array<const char*, 4> job;
};

// The innermost first: srun or mpirun may start torchrun, and mpirun may run inside Slurm.
constexpr auto launchers = std::to_array<Launcher>({
    {"RANK",
     "WORLD_SIZE",
     "LOCAL_RANK",
     "LOCAL_WORLD_SIZE",
     {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"}},
    {"OMPI_COMM_WORLD_RANK",
     "OMPI_COMM_WORLD_SIZE",
     "OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_LOCAL_SIZE",
     {"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "", ""}},
    {"PMI_RANK",
     "PMI_SIZE",
     "MPI_LOCALRANKID",
     "MPI_LOCALNRANKS",
     {"PMI_JOBID", "SLURM_JOB_ID", "SLURM_STEP_ID", ""}},
    {"SLURM_PROCID",
     "SLURM_STEP_NUM_TASKS",
     "SLURM_LOCALID",
     "",
     {"SLURM_JOB_ID", "SLURM_STEP_ID", "", ""}},
    {"SLURM_PROCID",
     "SLURM_NTASKS",
     "SLURM_LOCALID",
     "",
     {"SLURM_JOB_ID", "SLURM_STEP_ID", "MASTER_PORT", ""}},
});

std::optional<int> whole_number(const char* name) {
  const auto text = variable(name);
  if (!text) return std::nullopt;
  int value = 0;
  const char* const end = text->data() + text->size();
  const auto [stop, error] = std::from_chars(text->data(), end, value);
  if (error != std::errc() || stop != end) {
    throw std::invalid_argument(std::string(name) + " is \"" + *text + "\", not a whole number");
  }
  return value;
}

/// Whether srun's task is a shell that reads its commands from a terminal, as after `srun --pty
/// bash`. A further srun from that shell inherits SLURM_PTY_PORT, but has tasks of its own.
bool is_interactive_task() {
  constexpr auto shells = std::to_array<std::string_view>(
      {"sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish", "interactive"});
  if (!variable("SLURM_PTY_PORT")) return false;
  const auto task = whole_number("SLURM_TASK_PID");
  const std::vector<std::string> command =
      task ? os::command_line(*task) : std::vector{variable("SLURM_JOB_NAME").value_or("")};
  if (command.empty()) return false;
  const auto runs_a_script = [](const std::string& word) { return !word.starts_with('-'); };
  return std::ranges::count(shells,
                            command.front().substr(command.front().find_last_of("/-") + 1)) > 0 &&
         std::none_of(command.begin() + 1, command.end(), runs_a_script);
}

/// A batch script or an interactive shell has Slurm's variables too, but is a single process.
bool is_outside_srun() {
  const std::string step =
      variable("SLURM_STEP_ID").value_or(variable("SLURM_STEPID").value_or(""));
  const bool special_step =
      step.starts_with('-') || step.size() >= std::string("4294967290").size();
  return special_step || (step.empty() && variable("SLURM_JOB_NAME")) || is_interactive_task();
}

bool is_slurm(const Launcher& launcher) {
  return std::string_view(launcher.rank).starts_with("SLURM");
}

bool applies(const Launcher& launcher) {
  if (!variable(launcher.rank) || !variable(launcher.size)) return false;
  // srun's PMI plugins repeat Slurm's ranks, and leave out the rest. mpiexec gives a local rank.
  const bool is_from_srun = std::string_view(launcher.rank) == "PMI_RANK" &&
                            !variable(launcher.local_rank) &&
                            variable("PMI_RANK") == variable("SLURM_PROCID") &&
                            variable("PMI_SIZE") == variable("SLURM_STEP_NUM_TASKS");
  return !is_from_srun && !(is_slurm(launcher) && is_outside_srun());
}

std::string job_of(const Launcher& launcher) {
  std::string job;
  for (const char* name : launcher.job) {
    if (const auto value = variable(name)) job += *value + "/";
  }
  // MPICH names no job, but hands each rank a socket to its proxy, through any wrapper script.
  const auto socket =
      std::string_view(launcher.rank) == "PMI_RANK" ? whole_number("PMI_FD") : std::nullopt;
  if (const auto proxy = socket ? os::peer_process(*socket) : std::nullopt)
    job += std::to_string(*proxy) + "/";
  // Ranks that were started by hand have nothing in common but their parent.
  return job.empty() ? std::to_string(::getppid()) : job;
}

/// Of a Slurm list such as "gpu[03-05,09],cpu1".
std::string first_host(std::string nodes) {
  for (auto open = nodes.find('['); open != std::string::npos; open = nodes.find('[', open)) {
    const auto close = std::min(nodes.find(']', open), nodes.size());
    const auto end = std::min(nodes.find_first_of("-,", open), close);
    nodes.erase(end, close + 1 - end).erase(open, 1);
  }
  return nodes.substr(0, nodes.find(','));
}

std::optional<StoreAddress> store_of(int rank, bool spans_hosts) {
  auto host = variable("MASTER_ADDR");
  auto port = whole_number("MASTER_PORT");
  if (const auto nodes = variable("SLURM_STEP_NODELIST"); nodes && spans_hosts) {
    if (!host) host = first_host(*nodes);
    const auto number = [](const char* name) {
      return std::strtoull(variable(name).value_or("0").c_str(), nullptr, 10);
    };
    // Below the ephemeral ports.
    if (!port)
      port = static_cast<int>(20000 +
                              (((number("SLURM_JOB_ID") * 31) + number("SLURM_STEP_ID")) % 10000));
  }
  if (!host || !port) return std::nullopt;
  return StoreAddress{*host, *port,
                      rank == 0 && variable("TORCHELASTIC_USE_AGENT_STORE") != "True"};
}

}  // namespace

std::optional<Launch> read_launch() {
  const auto* const launcher = std::ranges::find_if(launchers, applies);
  if (launcher == launchers.end()) return std::nullopt;
  const Position me{whole_number(launcher->rank).value_or(0),
                    whole_number(launcher->size).value_or(0)};
  if (me.rank < 0 || me.rank >= me.size) {
    throw std::invalid_argument(std::string(launcher->rank) + " is " + std::to_string(me.rank) +
                                ", but " + launcher->size + " is " + std::to_string(me.size));
  }
  const bool spans_hosts = is_slurm(*launcher)
                               ? whole_number("SLURM_STEP_NUM_NODES").value_or(1) > 1
                               : whole_number(launcher->local_size).value_or(me.size) < me.size;
  return Launch{.position = me,
                .local_rank = whole_number(launcher->local_rank).value_or(me.rank),
                .spans_hosts = spans_hosts,
                .job = job_of(*launcher),
                .store = me.size > 1 ? store_of(me.rank, spans_hosts) : std::nullopt};
}

}  // namespace instep::detail
