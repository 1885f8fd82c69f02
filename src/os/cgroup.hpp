// How much of the host's processor time and memory this process may use.
#pragma once

#include <cstddef>
#include <string>

namespace instep::os {

/// The whole CPUs, at least 1, that the smallest quota on this process's control group and its
/// visible ancestors pays for; INT_MAX without a quota. `root` is put before every path.
int cgroup_cpu_limit(const std::string& root = "");

/// The smaller of that limit and the number of CPUs that this thread may run on.
int usable_cores(const std::string& root = "");

/// The bytes that this process could still fill, on the host and within its control groups.
std::size_t available_memory(const std::string& root = "");

}  // namespace instep::os
