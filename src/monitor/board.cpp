#include "monitor/board.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <map>

#include "call/wire.hpp"
#include "monitor/shared_box.hpp"
#include "os/process.hpp"

namespace instep::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* board_name = "instep-board";

struct LastCall {
  Summary summary;
  std::array<char, 24> group{};
  std::chrono::nanoseconds began{};
};

struct Layout {
  int version;
  std::atomic<double> seconds_awaited;  // Relaxed: only a statistic.
  alignas(128) SharedBox<sizeof(LastCall)> last_call;
  alignas(128) SharedBox<std::size_t{256} * 1024> report;
};

Layout& layout_of(const os::Mapping& memory) { return *reinterpret_cast<Layout*>(memory.data()); }

/// A process may end while its folder is being listed, which is no error.
std::vector<fs::path> entries_of(const fs::path& folder) {
  std::vector<fs::path> paths;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    paths.push_back(entry->path());
  }
  return paths;
}

std::optional<Report> read_if_board(const fs::path& descriptor) {
  std::error_code error;
  const std::string target = fs::read_symlink(descriptor, error);
  if (!target.starts_with(std::string("/memfd:") + board_name)) return std::nullopt;
  const os::Fd file(::open(descriptor.c_str(), O_RDONLY | O_CLOEXEC));
  struct stat facts{};
  if (::fstat(file.get(), &facts) != 0 || facts.st_uid != ::geteuid() || facts.st_size == 0) {
    return std::nullopt;
  }
  return read_board(os::Mapping(file, os::Mapping::Mode::read));
}

}  // namespace

Board::Board()
    : file_(os::create_shared_memory(board_name, sizeof(Layout))),
      memory_(file_, os::Mapping::Mode::write) {
  layout_of(memory_).version = protocol_version;
}

void Board::note_call(const Summary& call, std::string_view group) {
  LastCall last{.summary = call};
  group.copy(last.group.data(), last.group.size() - 1);
  last.began = os::coarse_now();  // Last, which lets the narrow stores above drain meanwhile.
  layout_of(memory_).last_call.write({reinterpret_cast<const char*>(&last), sizeof last});
}

void Board::post_awaited(Seconds total) {
  layout_of(memory_).seconds_awaited.store(total.count(), std::memory_order_relaxed);
}

void Board::post(const Report& report) { layout_of(memory_).report.write(wire::encode(report)); }

std::optional<Report> read_board(const os::Mapping& memory) {
  const Layout& layout = layout_of(memory);
  if (memory.size() != sizeof(Layout) || layout.version != protocol_version) return std::nullopt;
  auto report = wire::decode<Report>(layout.report.read());
  if (report) report->seconds_awaited = layout.seconds_awaited.load(std::memory_order_relaxed);
  const std::string noted = layout.last_call.read();
  if (report && noted.size() == sizeof(LastCall)) {
    LastCall last;
    noted.copy(reinterpret_cast<char*>(&last), sizeof last);
    report->last_call = last.summary.text();
    report->last_group = last.group.data();
    report->seconds_since_call = Seconds(os::coarse_now() - last.began).count();
  }
  return report;
}

std::vector<Report> read_all_boards() {
  std::map<std::uint64_t, Report> by_process;  // Joining ranks hold each other's boards.
  for (const fs::path& process : entries_of("/proc")) {
    if (process.filename().string().find_first_not_of("0123456789") != std::string::npos) continue;
    for (const fs::path& descriptor : entries_of(process / "fd")) {
      auto report = read_if_board(descriptor);
      if (!report || report->job_size == 0) continue;
      const int holder = std::stoi(process.filename());
      const bool is_owner = std::exchange(report->pid, holder) == holder;
      // In another PID namespace the owner knows itself by another number.
      if (is_owner || !by_process.contains(report->identity.process))
        by_process[report->identity.process] = *report;
    }
  }
  std::vector<Report> reports;
  reports.reserve(by_process.size());
  for (auto& [process, report] : by_process) reports.push_back(std::move(report));
  return reports;
}

}  // namespace instep::detail
