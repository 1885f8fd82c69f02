// The formats are those of cgroups(7), cgroup_namespaces(7) and proc_pid_mountinfo(5).
#include "os/cgroup.hpp"

#include <algorithm>
#include <charconv>
#include <climits>
#include <cstdint>
#include <optional>
#include <sstream>
#include <vector>

#include "os/fd.hpp"
#include "os/process.hpp"

namespace instep::os {
namespace {

using Strings = std::vector<std::string>;

/// Leaves out empty parts.
Strings split(const std::string& text, char separator) {
  Strings parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) {
    if (!part.empty()) parts.push_back(part);
  }
  return parts;
}

std::string text_of(const std::string& path) { return read_file(path).value_or(""); }

bool lists(const std::string& list, const std::string& controller) {
  return std::ranges::count(split(list, ','), controller) > 0;
}

/// mountinfo writes white space and backslashes as a backslash and three octal digits.
std::string unescaped(std::string path) {
  for (auto at = path.find('\\'); at != std::string::npos && at + 4 <= path.size();
       at = path.find('\\', at + 1)) {
    int code = 0;
    std::from_chars(path.data() + at + 1, path.data() + at + 4, code, 8);
    path.replace(at, 4, 1, static_cast<char>(code));
  }
  return path;
}

/// A mount of a hierarchy that may have a given controller.
struct Mount {
  bool is_v2;
  Strings top;  ///< The group that the mount point shows.
  std::string point;
};

std::optional<Mount> mount_with(const std::string& controller, const std::string& line) {
  // Six fields, some optional ones, a dash, and then the type, the source and the type's options.
  const std::size_t dash = line.find(" - ");
  if (dash == std::string::npos) return std::nullopt;
  const Strings place = split(line.substr(0, dash), ' ');
  const Strings kind = split(line.substr(dash + 3), ' ');
  if (place.size() < 6 || kind.empty()) return std::nullopt;
  const bool is_v2 = kind.front() == "cgroup2";
  if (!is_v2 && !(kind.front() == "cgroup" && lists(kind.back(), controller))) return std::nullopt;
  return Mount{is_v2, split(unescaped(place[3]), '/'), unescaped(place[4])};
}

/// Each line is "number:controllers:path", and only v2's has no controllers.
std::optional<Strings> own_group(const Strings& memberships, const std::string& controller,
                                 bool is_v2) {
  for (const std::string& line : memberships) {
    std::istringstream stream(line);
    std::string controllers;
    std::string path;
    std::getline(stream.ignore(INT_MAX, ':'), controllers, ':');
    if (std::getline(stream, path) &&
        (is_v2 ? controllers.empty() : lists(controllers, controller))) {
      return split(path, '/');
    }
  }
  return std::nullopt;
}

/// The folders of `group` and its ancestors within a mount. Both paths start at the root of this
/// process's cgroup namespace, and begin with ".." where they lead out of it.
Strings folders_above(const Strings& group, const Mount& mount) {
  const auto is_up = [](const std::string& name) { return name == ".."; };
  const auto [below, rest_of_top] = std::ranges::mismatch(group, mount.top);
  if (std::any_of(below, group.end(), is_up) || !std::all_of(rest_of_top, mount.top.end(), is_up)) {
    return {};
  }
  Strings folders{mount.point};
  // A top outside the namespace is an ancestor, but the names on the way down from it are hidden.
  if (rest_of_top != mount.top.end()) return folders;
  for (auto name = below; name != group.end(); ++name) {
    folders.push_back(folders.back() + "/" + *name);
  }
  return folders;
}

/// No quota is "max" in v2 and -1 in v1, and a group without the controller has no such file.
int cpus_in(const std::string& folder, bool is_v2) {
  std::istringstream stream(is_v2 ? text_of(folder + "/cpu.max")
                                  : text_of(folder + "/cpu.cfs_quota_us") + " " +
                                        text_of(folder + "/cpu.cfs_period_us"));
  long long quota = 0;
  long long period = 0;
  if (!(stream >> quota >> period) || quota <= 0 || period <= 0) return INT_MAX;
  return static_cast<int>(std::clamp<long long>(quota / period, 1, INT_MAX));
}

/// The number after `key` in a file of such pairs.
std::optional<std::int64_t> entry_of(const std::string& text, const std::string& key) {
  std::istringstream stream(text);
  for (std::string word; stream >> word;) {
    if (std::int64_t value = 0; word == key && stream >> value) return value;
  }
  return std::nullopt;
}

/// The page cache gives way, so only anonymous and shared memory count as used.
std::int64_t memory_left_in(const std::string& folder, bool is_v2) {
  std::int64_t left = 0;
  const char* const limit = is_v2 ? "/memory.max" : "/memory.limit_in_bytes";
  if (!(std::istringstream(text_of(folder + limit)) >> left)) return INT64_MAX;
  const std::string used = text_of(folder + "/memory.stat");
  return left - entry_of(used, is_v2 ? "anon" : "total_rss").value_or(0) -
         entry_of(used, is_v2 ? "shmem" : "total_shmem").value_or(0);
}

/// The least of `most` and of `limit_of` each of this process's control groups and their ancestors.
template <class Number, class Limit>
Number tightest(const std::string& root, const std::string& controller, Number most,
                Limit limit_of) {
  const Strings memberships = split(text_of(root + "/proc/self/cgroup"), '\n');
  for (const std::string& line : split(text_of(root + "/proc/self/mountinfo"), '\n')) {
    const auto mount = mount_with(controller, line);
    if (!mount) continue;
    const auto group = own_group(memberships, controller, mount->is_v2);
    if (!group) continue;
    for (const std::string& folder : folders_above(*group, *mount)) {
      most = std::min(most, limit_of(root + folder, mount->is_v2));
    }
  }
  return most;
}

}  // namespace

int cgroup_cpu_limit(const std::string& root) { return tightest(root, "cpu", INT_MAX, cpus_in); }

std::size_t available_memory(const std::string& root) {
  const std::string host = text_of(root + "/proc/meminfo");
  const auto kibibytes = entry_of(host, "MemAvailable:");
  const std::int64_t on_host =
      kibibytes ? (*kibibytes + entry_of(host, "SwapFree:").value_or(0)) * 1024 : INT64_MAX;
  return static_cast<std::size_t>(
      std::max<std::int64_t>(0, tightest(root, "memory", on_host, memory_left_in)));
}

int usable_cores(const std::string& root) {
  const cpu_set_t cpus = allowed_cpus();
  return std::min(CPU_COUNT(&cpus), cgroup_cpu_limit(root));
}

}  // namespace instep::os
