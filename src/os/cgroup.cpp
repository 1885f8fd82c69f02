// The formats are those of cgroups(7), cgroup_namespaces(7) and proc_pid_mountinfo(5).
#include "os/cgroup.hpp"

#include <algorithm>
#include <charconv>
#include <climits>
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

bool lists_cpu(const std::string& list) { return std::ranges::count(split(list, ','), "cpu") > 0; }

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

/// A mount of a hierarchy that may have the CPU controller.
struct Mount {
  bool is_v2;
  Strings top;  ///< The group that the mount point shows.
  std::string point;
};

std::optional<Mount> cpu_mount(const std::string& line) {
  // Six fields, some optional ones, a dash, and then the type, the source and the type's options.
  const std::size_t dash = line.find(" - ");
  if (dash == std::string::npos) return std::nullopt;
  const Strings place = split(line.substr(0, dash), ' ');
  const Strings kind = split(line.substr(dash + 3), ' ');
  if (place.size() < 6 || kind.empty()) return std::nullopt;
  const bool is_v2 = kind.front() == "cgroup2";
  if (!is_v2 && !(kind.front() == "cgroup" && lists_cpu(kind.back()))) return std::nullopt;
  return Mount{is_v2, split(unescaped(place[3]), '/'), unescaped(place[4])};
}

/// Each line is "number:controllers:path", and only v2's has no controllers.
std::optional<Strings> own_group(const Strings& memberships, bool is_v2) {
  for (const std::string& line : memberships) {
    std::istringstream stream(line);
    std::string controllers;
    std::string path;
    std::getline(stream.ignore(INT_MAX, ':'), controllers, ':');
    if (std::getline(stream, path) && (is_v2 ? controllers.empty() : lists_cpu(controllers))) {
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
int limit_in(const std::string& folder, bool is_v2) {
  std::istringstream stream(is_v2 ? text_of(folder + "/cpu.max")
                                  : text_of(folder + "/cpu.cfs_quota_us") + " " +
                                        text_of(folder + "/cpu.cfs_period_us"));
  long long quota = 0;
  long long period = 0;
  if (!(stream >> quota >> period) || quota <= 0 || period <= 0) return INT_MAX;
  return static_cast<int>(std::clamp<long long>(quota / period, 1, INT_MAX));
}

}  // namespace

int cgroup_cpu_limit(const std::string& root) {
  const Strings memberships = split(text_of(root + "/proc/self/cgroup"), '\n');
  int limit = INT_MAX;
  for (const std::string& line : split(text_of(root + "/proc/self/mountinfo"), '\n')) {
    const auto mount = cpu_mount(line);
    if (!mount) continue;
    const auto group = own_group(memberships, mount->is_v2);
    if (!group) continue;
    for (const std::string& folder : folders_above(*group, *mount)) {
      limit = std::min(limit, limit_in(root + folder, mount->is_v2));
    }
  }
  return limit;
}

int usable_cores(const std::string& root) {
  const cpu_set_t cpus = allowed_cpus();
  return std::min(CPU_COUNT(&cpus), cgroup_cpu_limit(root));
}

}  // namespace instep::os
