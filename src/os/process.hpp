// Facts from the kernel about processes and threads.
#pragma once

#include <sched.h>

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include "os/fd.hpp"

namespace instep::os {

/// A pidfd for `pid`; empty if it is gone, or if the kernel (before 5.3) or a sandbox has none.
Fd open_pidfd(int pid);

/// A descriptor that becomes readable when this process ends: its pidfd, or else the end of a pipe.
/// Unlike a process id, it means the same in every PID namespace.
Fd own_liveness();

/// Empty if the process is gone.
std::vector<std::string> command_line(int pid);

/// Another process of this host. Without a descriptor it is followed through /proc.
class ProcessHandle {
 public:
  /// `pid` is 0 if the process has no known id in this namespace.
  ProcessHandle(int pid, Fd pidfd);

  [[nodiscard]] int pid() const { return pid_; }
  [[nodiscard]] bool ended() const;
  [[nodiscard]] bool stopped() const;
  /// Such as "was killed by SIGKILL", as far as the kernel still knows.
  [[nodiscard]] std::string how_it_ended() const;

 private:
  int pid_;
  Fd pidfd_;
  std::string start_time_;  // Tells this process from a later one with its number.
};

int thread_id();
bool on_main_thread();

/// Whether a thread of this process sleeps on a futex with no time limit, as in a future's wait.
bool sleeps_without_limit(int thread);

/// The CPUs that this thread may run on.
cpu_set_t allowed_cpus();

/// Equal for processes that can reach each other's abstract sockets and belong to one user.
std::string host_identity();

/// Equal for processes of one host to which a process id means the same.
std::uint64_t pid_namespace();

/// The host's monotonic clock, to a few milliseconds, at a fraction of the cost of a precise read.
std::chrono::nanoseconds coarse_now();

std::uint64_t random_number();

}  // namespace instep::os
