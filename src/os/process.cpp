#include "os/process.hpp"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <ctime>
#include <iterator>
#include <map>
#include <mutex>
#include <sstream>
#include <vector>

namespace instep::os {
namespace {

constexpr long pidfd_open_call = 434;  // The same on every architecture; old headers lack it.

// Field numbers of /proc/PID/stat, from proc_pid_stat(5).
constexpr std::size_t state_field = 3;
constexpr std::size_t threads_field = 20;
constexpr std::size_t start_time_field = 22;
constexpr std::size_t exit_code_field = 52;

std::vector<std::string> words_of(const std::string& text) {
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

/// Empty if the process is gone.
std::string stat_field(int pid, std::size_t field) {
  const std::string text = read_file("/proc/" + std::to_string(pid) + "/stat").value_or("");
  // The second field is the program's name in brackets, which may hold spaces and brackets.
  const auto words = words_of(text.substr(text.rfind(')') + 1));
  return field - state_field < words.size() ? words[field - state_field] : "";
}

/// The number that a pidfd's process has in this process's namespace.
int local_pid(const Fd& pidfd, int fallback) {
  const auto words =
      words_of(read_file("/proc/self/fdinfo/" + std::to_string(pidfd.get())).value_or(""));
  const auto label = std::ranges::find(words, "Pid:");
  const int pid = std::distance(label, words.end()) > 1 ? std::stoi(*std::next(label)) : -1;
  return pid >= 0 ? pid : fallback;
}

/// Linux 6.15 and later keep a reaped process's status for the holders of its pidfd.
std::optional<int> status_from_pidfd(const Fd& pidfd) {
  constexpr std::uint64_t wants_exit = 1U << 3U;
  struct Info {
    std::uint64_t mask;
    std::array<std::uint32_t, 13> other_facts;
    std::int32_t status;
  } info{.mask = wants_exit, .other_facts = {}, .status = 0};
  if (::ioctl(pidfd.get(), _IOWR(0xFF, 11, Info), &info) != 0) return std::nullopt;
  return (info.mask & wants_exit) != 0 ? std::optional(info.status) : std::nullopt;
}

std::uint64_t inode_of(const char* path) {
  struct stat facts{};
  return ::stat(path, &facts) == 0 ? facts.st_ino : 0;
}

std::string signal_name(int number) {
  const std::map<int, const char*> names = {
      {SIGKILL, "SIGKILL"}, {SIGTERM, "SIGTERM"}, {SIGSEGV, "SIGSEGV"}, {SIGABRT, "SIGABRT"},
      {SIGBUS, "SIGBUS"},   {SIGINT, "SIGINT"},   {SIGHUP, "SIGHUP"},   {SIGILL, "SIGILL"}};
  return names.contains(number) ? names.at(number) : "signal " + std::to_string(number);
}

}  // namespace

Fd open_pidfd(int pid) { return Fd(static_cast<int>(::syscall(pidfd_open_call, pid, 0))); }

Fd own_liveness() {
  if (Fd pidfd = open_pidfd(::getpid())) return pidfd;
  // The writing end stays open until the process ends. A forked child closes both, as any Fd.
  static std::mutex mutex;
  static auto* const ends = new std::map<unsigned, std::array<Fd, 2>>;
  const std::scoped_lock lock(mutex);
  std::array<Fd, 2>& own = (*ends)[fork_generation()];
  if (std::array<int, 2> numbers{}; !own[0]) {
    if (::pipe2(numbers.data(), O_CLOEXEC) != 0) fail("open a pipe");
    own = {Fd(numbers[0]), Fd(numbers[1])};
  }
  return own[0].duplicate();
}

std::vector<std::string> command_line(int pid) {
  std::istringstream stream(read_file("/proc/" + std::to_string(pid) + "/cmdline").value_or(""));
  std::vector<std::string> words;
  for (std::string word; std::getline(stream, word, '\0');) words.push_back(word);
  return words;
}

ProcessHandle::ProcessHandle(int pid, Fd pidfd)
    : pid_(pidfd ? local_pid(pidfd, pid) : pid),
      pidfd_(std::move(pidfd)),
      start_time_(stat_field(pid_, start_time_field)) {}

bool ProcessHandle::ended() const {
  if (pidfd_) return pidfd_.readable();
  const std::string start_time = stat_field(pid_, start_time_field);
  if (start_time.empty() || start_time != start_time_) return true;
  // A zombie with more threads is only a main thread that has returned.
  return stat_field(pid_, state_field) == "Z" && stat_field(pid_, threads_field) == "1";
}

bool ProcessHandle::stopped() const {
  const std::string state = stat_field(pid_, state_field);
  return state == "T" || state == "t";
}

std::string ProcessHandle::how_it_ended() const {
  const std::string of_zombie =
      stat_field(pid_, state_field) == "Z" ? stat_field(pid_, exit_code_field) : "";
  const auto known = of_zombie.empty() ? status_from_pidfd(pidfd_) : std::stoi(of_zombie);
  if (!known) return "has ended";
  const int status = *known;
  if (WIFSIGNALED(status)) return "was killed by " + signal_name(WTERMSIG(status));
  return "exited with status " + std::to_string(WEXITSTATUS(status));
}

int thread_id() { return static_cast<int>(::syscall(SYS_gettid)); }

bool on_main_thread() {
  // Cached, since every call asks. The thread that forks becomes the child's main thread.
  thread_local std::optional<unsigned> asked_in;
  thread_local bool is_main = false;
  const unsigned generation = fork_generation();
  if (std::exchange(asked_in, generation) != generation) is_main = thread_id() == ::getpid();
  return is_main;
}

bool sleeps_without_limit(int thread) {
  // The file lists the system call's number and then its arguments; a futex's fourth is the limit.
  const auto words =
      words_of(read_file("/proc/self/task/" + std::to_string(thread) + "/syscall").value_or(""));
  return words.size() > 4 && words[0] == std::to_string(SYS_futex) && words[4] == "0x0";
}

cpu_set_t allowed_cpus() {
  cpu_set_t cpus{};
  if (::sched_getaffinity(0, sizeof cpus, &cpus) != 0) {
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) CPU_SET(cpu, &cpus);  // More than the set holds.
  }
  return cpus;
}

std::string host_identity() {
  utsname names{};
  ::uname(&names);
  return read_file("/proc/sys/kernel/random/boot_id").value_or("") + names.nodename + "/" +
         std::to_string(inode_of("/proc/self/ns/net")) + "/" + std::to_string(::geteuid());
}

std::uint64_t pid_namespace() { return inode_of("/proc/self/ns/pid"); }

std::chrono::nanoseconds coarse_now() {
  timespec now{};
  ::clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec);
}

std::uint64_t random_number() {
  std::uint64_t number = 0;
  if (::getrandom(&number, sizeof number, 0) != sizeof number) fail("draw a random number");
  return number;
}

}  // namespace instep::os
