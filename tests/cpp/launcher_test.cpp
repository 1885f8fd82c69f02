// The variables of each launcher, as people start them.
#include "bootstrap/launcher.hpp"

#include <gmock/gmock.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <list>
#include <map>
#include <thread>

#include "os/process.hpp"
#include "ranks.hpp"

namespace instep::test {
namespace {

using Variables = std::map<std::string, std::string>;

std::optional<detail::Launch> launch_with(const Variables& base, const Variables& changes = {}) {
  Variables all = changes;
  all.insert(base.begin(), base.end());
  std::list<Setting> settings;
  for (const auto& [name, value] : all) settings.emplace_back(name, value);
  return detail::read_launch();
}

/// Task 5 of 8 on two nodes.
Variables srun() {
  return {{"SLURM_JOB_ID", "70"},
          {"SLURM_STEP_ID", "2"},
          {"SLURM_JOB_NAME", "bash"},
          {"SLURM_PROCID", "5"},
          {"SLURM_LOCALID", "1"},
          {"SLURM_NTASKS", "8"},
          {"SLURM_STEP_NUM_TASKS", "8"},
          {"SLURM_STEP_NUM_NODES", "2"},
          {"SLURM_STEP_NODELIST", "gpu[03-04]"}};
}

TEST(Launcher, SrunIsReadAlikeWithAnyMpiPlugin) {
  for (const Variables& plugin :
       {Variables{}, Variables{{"PMIX_RANK", "5"}},
        Variables{{"PMI_RANK", "5"}, {"PMI_SIZE", "8"}, {"PMI_JOBID", "70.2"}}}) {
    const detail::Launch launch = launch_with(srun(), plugin).value();
    EXPECT_EQ(launch.position.rank, 5);
    EXPECT_EQ(launch.local_rank, 1);
    EXPECT_TRUE(launch.spans_hosts);
    EXPECT_EQ(launch.store.value().host, "gpu03");
  }
}

TEST(Launcher, MpiexecInsideSlurmHasRanksOfItsOwn) {
  const auto launch =
      launch_with(srun(), {{"PMI_RANK", "5"}, {"PMI_SIZE", "8"}, {"MPI_LOCALRANKID", "3"}});
  EXPECT_EQ(launch.value().local_rank, 3);
}

TEST(Launcher, TheStoreIsOnSlurmsFirstNode) {
  for (const auto& [nodes, first] : Variables{{"gpu[03-05,09],cpu1", "gpu03"},
                                              {"a,b", "a"},
                                              {"rack[1-2]-n[07,11]", "rack1-n07"},
                                              {"x[4],y[1-2]", "x4"}}) {
    EXPECT_EQ(launch_with(srun(), {{"SLURM_STEP_NODELIST", nodes}}).value().store.value().host,
              first);
  }
}

TEST(Launcher, AnInteractiveShellIsOneProcessButAnSrunFromItIsMany) {
  const auto is_job = [](std::string argument) {
    std::array<int, 2> input{};
    EXPECT_EQ(::pipe(input.data()), 0);
    const os::Fd reading(input[0]);
    const os::Fd writing(input[1]);
    posix_spawn_file_actions_t actions{};
    ::posix_spawn_file_actions_init(&actions);
    ::posix_spawn_file_actions_adddup2(&actions, reading.get(), STDIN_FILENO);
    std::string shell = "/bin/sh";
    const std::array<char*, 3> words{shell.data(), argument.data(), nullptr};
    pid_t task = 0;
    EXPECT_EQ(::posix_spawn(&task, shell.c_str(), &actions, nullptr, words.data(), environ), 0);
    ::posix_spawn_file_actions_destroy(&actions);
    while (os::command_line(task) != std::vector{shell, argument}) std::this_thread::yield();
    const auto launch = launch_with(srun(), {{"SLURM_PTY_PORT", "4000"},
                                             {"SLURM_TASK_PID", std::to_string(task)},
                                             {"PMI_RANK", "5"},
                                             {"PMI_SIZE", "8"}});
    ::kill(task, SIGKILL);
    ::waitpid(task, nullptr, 0);
    return launch.has_value();
  };
  EXPECT_FALSE(is_job("-s"));
  EXPECT_TRUE(is_job("/dev/stdin"));  // A wrapper script.
  EXPECT_FALSE(launch_with(srun(), {{"SLURM_PTY_PORT", "4000"}}));
  EXPECT_FALSE(launch_with(srun(), {{"SLURM_STEP_ID", "4294967290"}}));  // salloc's shell.
}

TEST(Launcher, MpichsRanksAreOneJobByTheirProxyWhateverTheirParents) {
  std::array<int, 2> pair{};
  ASSERT_EQ(::socketpair(AF_UNIX, SOCK_STREAM, 0, pair.data()), 0);
  const os::Fd proxy(pair[0]);
  const os::Fd rank(pair[1]);
  const auto launch =
      launch_with({{"PMI_RANK", "0"}, {"PMI_SIZE", "2"}, {"PMI_FD", std::to_string(rank.get())}});
  EXPECT_EQ(launch.value().job, std::to_string(::getpid()) + "/");
}

TEST(Launcher, ASlurmBatchScriptIsOneProcessButSrunIsMany) {
  const Setting name("SLURM_JOB_NAME", "train");
  const Setting rank("SLURM_PROCID", "0");
  const Setting size("SLURM_NTASKS", "4");
  EXPECT_EQ(Group::from_environment().size(), 1);
  const Setting step("SLURM_STEP_ID", "0");
  EXPECT_EQ(detail::read_launch().value().position.size, 4);
}

TEST(Launcher, WithoutTorchSeveralHostsAreAClearError) {
  const Setting rank("RANK", "0");
  const Setting size("WORLD_SIZE", "2");
  const Setting local("LOCAL_WORLD_SIZE", "1");
  const auto error = thrown_by<Error>([] { Group::from_environment({.timeout = Timeout(50)}); });
  EXPECT_THAT(error.what(), testing::HasSubstr("spans several hosts"));
  const Setting wrong("RANK", "2");
  EXPECT_THROW(Group::from_environment(), std::invalid_argument);
}

}  // namespace
}  // namespace instep::test
