// The page on which a process says what it is doing, for its peers and for `instep status`.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "call/settings.hpp"
#include "call/summary.hpp"
#include "diagnosis/report.hpp"
#include "os/shared_memory.hpp"

namespace instep::detail {

class Board {
 public:
  Board();

  [[nodiscard]] const os::Fd& file() const { return file_; }
  [[nodiscard]] const os::Mapping& memory() const { return memory_; }

  /// Cheap enough for every call.
  void note_call(const Summary& call, std::string_view group);
  void post_awaited(Seconds total);
  void post(const Report& report);

 private:
  os::Fd file_;
  os::Mapping memory_;
};

/// Empty if the board is of another version, or holds no whole report.
std::optional<Report> read_board(const os::Mapping& memory);

/// The reports of all processes of this user and host that are in a job.
std::vector<Report> read_all_boards();

}  // namespace instep::detail
