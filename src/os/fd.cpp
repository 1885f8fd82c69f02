#include "os/fd.hpp"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <mutex>
#include <system_error>
#include <vector>

namespace instep::os {
namespace {

struct Registry {
  std::mutex mutex;
  std::vector<int> open;
  unsigned generation = 0;  // Changes only in a new child, which has a single thread.
};

Registry& registry() {
  // Never destroyed: descriptors may close during static destruction.
  static Registry* const instance = [] {
    pthread_atfork([] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); },
                   [] {
                     for (const int number : registry().open) ::close(number);
                     registry().open.clear();
                     ++registry().generation;
                     registry().mutex.unlock();
                   });
    return new Registry;
  }();
  return *instance;
}

}  // namespace

void fail(std::string_view action) {
  const int code = errno;
  throw std::system_error(code, std::generic_category(), "instep could not " + std::string(action));
}

unsigned fork_generation() { return registry().generation; }

Fd::Fd(int number) : number_(number), generation_(fork_generation()) {
  if (number < 0) return;
  const int code = errno;
  const std::scoped_lock lock(registry().mutex);
  registry().open.push_back(number);
  errno = code;
}

Fd& Fd::operator=(Fd&& other) noexcept {
  std::swap(number_, other.number_);
  std::swap(generation_, other.generation_);
  return *this;
}

Fd::~Fd() {
  if (number_ < 0 || generation_ != fork_generation()) return;
  const std::scoped_lock lock(registry().mutex);
  std::erase(registry().open, number_);
  ::close(number_);
}

Fd Fd::checked(int number, std::string_view action) {
  if (number < 0) fail(action);
  return Fd(number);
}

Fd Fd::duplicate() const {
  return checked(::fcntl(number_, F_DUPFD_CLOEXEC, 0), "duplicate a descriptor");
}

bool Fd::readable() const {
  pollfd request{.fd = number_, .events = POLLIN, .revents = 0};
  return ::poll(&request, 1, 0) > 0;
}

std::optional<std::string> read_file(const std::string& path) {
  const Fd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) return std::nullopt;
  std::string text;
  std::array<char, 4096> block{};
  while (true) {
    const ssize_t got = ::read(file.get(), block.data(), block.size());
    if (got < 0) return std::nullopt;
    if (got == 0) return text;
    text.append(block.data(), static_cast<std::size_t>(got));
  }
}

}  // namespace instep::os
