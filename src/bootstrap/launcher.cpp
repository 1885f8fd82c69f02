#include "bootstrap/launcher.hpp"

#include <unistd.h>

#include <array>
#include <charconv>
#include <stdexcept>

#include "call/settings.hpp"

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

/// A batch script or an allocation's shell has Slurm's variables too, but is a single process.
bool is_outside_srun() {
  const std::string step =
      variable("SLURM_STEP_ID").value_or(variable("SLURM_STEPID").value_or(""));
  const bool special_step =
      step.starts_with('-') || step.size() >= std::string("4294967290").size();
  return special_step || (step.empty() && variable("SLURM_JOB_NAME"));
}

}  // namespace

std::optional<Launch> read_launch() {
  for (const Launcher& launcher : launchers) {
    const bool is_slurm = std::string_view(launcher.rank).starts_with("SLURM");
    if (!variable(launcher.rank) || !variable(launcher.size) || (is_slurm && is_outside_srun())) {
      continue;
    }
    const Position me{whole_number(launcher.rank).value_or(0),
                      whole_number(launcher.size).value_or(0)};
    if (me.rank < 0 || me.rank >= me.size) {
      throw std::invalid_argument(std::string(launcher.rank) + " is " + std::to_string(me.rank) +
                                  ", but " + launcher.size + " is " + std::to_string(me.size));
    }
    std::string job;
    for (const char* name : launcher.job) {
      if (const auto value = variable(name)) job += *value + "/";
    }
    // Ranks that were started by hand have nothing in common but their parent.
    if (job.empty()) job = std::to_string(::getppid());
    const bool spans_hosts = is_slurm
                                 ? whole_number("SLURM_STEP_NUM_NODES").value_or(1) > 1
                                 : whole_number(launcher.local_size).value_or(me.size) < me.size;
    return Launch{.position = me,
                  .local_rank = whole_number(launcher.local_rank).value_or(me.rank),
                  .spans_hosts = spans_hosts,
                  .job = job};
  }
  return std::nullopt;
}

}  // namespace instep::detail
