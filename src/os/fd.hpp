// File descriptors, and what a fork does to them.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace instep::os {

/// Throws std::system_error for errno.
[[noreturn]] void fail(std::string_view action);

/// Differs between a process and each child that it forks.
unsigned fork_generation();

/// An owned descriptor. A forked child closes its copy at once, so that a loader worker keeps no
/// dead rank's sockets or memory open.
class Fd {
 public:
  Fd() = default;
  /// A negative number gives an empty Fd.
  explicit Fd(int number);
  Fd(Fd&& other) noexcept
      : number_(std::exchange(other.number_, -1)), generation_(other.generation_) {}
  Fd& operator=(Fd&& other) noexcept;
  Fd(const Fd&) = delete;
  Fd& operator=(const Fd&) = delete;
  ~Fd();

  /// Owns the result of a system call, or throws its error.
  static Fd checked(int number, std::string_view action);

  [[nodiscard]] int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

  [[nodiscard]] Fd duplicate() const;

  /// Whether a read would return now, with data or with the end of the stream.
  [[nodiscard]] bool readable() const;

 private:
  int number_ = -1;
  unsigned generation_ = 0;
};

/// The text of a small file, such as those in /proc.
std::optional<std::string> read_file(const std::string& path);

}  // namespace instep::os
