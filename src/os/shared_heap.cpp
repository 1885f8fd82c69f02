#include "os/shared_heap.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <mutex>
#include <new>
#include <stdexcept>
#include <string>
#include <tuple>

#include "os/cgroup.hpp"
#include "os/shared_memory.hpp"

namespace instep::os {
namespace {

constexpr int read_write = PROT_READ | PROT_WRITE;

class NoRoom final : public std::bad_alloc {
 public:
  explicit NoRoom(std::size_t bytes)
      : message_("instep could not allocate " + std::to_string(bytes) + " bytes of shared memory") {
  }
  [[nodiscard]] const char* what() const noexcept override { return message_.what(); }

 private:
  std::runtime_error message_;  // Unlike a string, it is copied without throwing.
};

struct flock lock_on(short type, std::size_t offset, std::size_t bytes) {
  return {.l_type = type,
          .l_whence = SEEK_SET,
          .l_start = static_cast<off_t>(offset),
          .l_len = static_cast<off_t>(bytes),
          .l_pid = 0};
}

}  // namespace

std::size_t page_bytes() {
  static const auto bytes = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
  return bytes;
}

/// A child maps the blocks privately, through a file description of its own with a lock on each.
/// Such locks last as long as the mappings do, so they tell which pages a child may still read.
class SharedHeap::Forks {
 public:
  static Forks& instance() {
    // Never destroyed: blocks may be freed during static destruction.
    static auto* const forks = new Forks;
    return *forks;
  }

  static void watch() {
    fork_generation();  // Descriptors register first, so that a fork takes their lock second.
    instance();
    pthread_atfork([] { instance().prepare(); }, [] { instance().finish(); },
                   [] { instance().adopt(); });
  }

  std::mutex mutex;
  std::weak_ptr<SharedHeap> current;

 private:
  void prepare() {
    std::unique_lock lock(mutex);
    if (const auto heap = current.lock()) {
      lock.unlock();
      heap->give_back({});
      lock.lock();
    }
    heap_ = current.lock();
    lock.release();
    if (!heap_ || heap_->blocks_.empty()) return;
    // Not an Fd, since the child closes those first.
    const std::string path = "/proc/self/fd/" + std::to_string(heap_->file_.get());
    file_ = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
    if (file_ < 0) {
      file_ = ::fcntl(heap_->file_.get(), F_DUPFD_CLOEXEC, 0);
      return;
    }
    for (const auto& [address, extent] : heap_->blocks_) {
      struct flock range = lock_on(F_RDLCK, extent.offset, extent.bytes);
      ::fcntl(file_, F_OFD_SETLK, &range);
    }
  }

  void adopt() {
    current.reset();
    if (!heap_) return finish();
    for (const auto& [address, extent] : heap_->blocks_) {
      if (::mmap(address, extent.bytes, read_write, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, file_,
                 static_cast<off_t>(extent.offset)) == MAP_FAILED) {
        ::mprotect(address, extent.bytes, PROT_READ);  // The parent's values come first.
      }
    }
    finish();
  }

  void finish() {
    if (file_ >= 0) ::close(std::exchange(file_, -1));
    const auto last = std::exchange(heap_, nullptr);
    mutex.unlock();
  }

  // Only during a fork.
  std::shared_ptr<SharedHeap> heap_;
  int file_ = -1;
};

std::shared_ptr<SharedHeap> SharedHeap::of_this_process() {
  static std::once_flag watched;
  std::call_once(watched, Forks::watch);
  Forks& forks = Forks::instance();
  const std::scoped_lock lock(forks.mutex);
  std::shared_ptr<SharedHeap> heap = forks.current.lock();
  if (!heap) forks.current = heap = std::shared_ptr<SharedHeap>(new SharedHeap);
  return heap;
}

SharedHeap::SharedHeap() : file_(create_growing_memory("instep-buffers")) {}

std::shared_ptr<std::byte> SharedHeap::allocate(std::size_t bytes) {
  if (bytes == 0) return nullptr;
  if (bytes > PTRDIFF_MAX / 2) throw NoRoom(bytes);
  const std::size_t page = page_bytes();
  give_back({});
  const Extent extent = reserve((bytes + page - 1) / page * page);
  void* const mapped = fill(extent)
                           ? ::mmap(nullptr, extent.bytes, read_write, MAP_SHARED | MAP_POPULATE,
                                    file_.get(), static_cast<off_t>(extent.offset))
                           : MAP_FAILED;
  if (mapped == MAP_FAILED) {
    give_back({extent});
    throw NoRoom(bytes);
  }
  std::shared_ptr<std::byte> block(
      static_cast<std::byte*>(mapped),
      [heap = shared_from_this(), extent](std::byte* address) { heap->release(address, extent); });
  const std::scoped_lock lock(Forks::instance().mutex);
  if (has_stale_pages_) std::memset(mapped, 0, extent.bytes);
  blocks_.emplace(block.get(), extent);
  return block;
}

SharedHeap::Extent SharedHeap::reserve(std::size_t bytes) {
  const std::scoped_lock lock(Forks::instance().mutex);
  std::size_t offset = 0;
  for (const auto& [start, end] : reserved_) {
    if (start - offset >= bytes) break;
    offset = end;
  }
  reserved_.emplace(offset, offset + bytes);
  return {offset, bytes};
}

/// A page that is missing when it is touched costs a SIGBUS, or brings in the out-of-memory killer.
/// The latter would also answer fallocate(), so room is checked as other ranks may be using it up.
bool SharedHeap::fill(Extent extent) const {
  constexpr std::size_t slice = std::size_t{4} << 20U;  // A signal undoes one.
  constexpr std::size_t between_checks = 16 * slice;
  rlimit file_size{};
  ::getrlimit(RLIMIT_FSIZE, &file_size);
  if (extent.offset + extent.bytes > file_size.rlim_cur) return false;  // That would be SIGXFSZ.
  for (std::size_t done = 0; done < extent.bytes; done += slice) {
    if (done % between_checks == 0 && extent.bytes - done > available_memory()) return false;
    while (::fallocate(file_.get(), 0, static_cast<off_t>(extent.offset + done),
                       static_cast<off_t>(std::min(slice, extent.bytes - done))) != 0) {
      if (errno != EINTR) return false;
    }
  }
  return true;
}

void SharedHeap::release(std::byte* address, Extent extent) {
  std::unique_lock lock(Forks::instance().mutex);
  const auto first = blocks_.lower_bound(address);
  const bool is_whole =
      first != blocks_.end() && first->first == address && first->second.bytes == extent.bytes;
  blocks_.erase(first, blocks_.lower_bound(address + extent.bytes));
  lock.unlock();
  ::munmap(address, extent.bytes);
  if (generation_ != fork_generation()) return;
  if (is_whole) return give_back({extent});
  // A part was made private. The extent stays reserved, as a peer may yet write there.
  if (!is_held_by_child(extent)) std::ignore = drop_pages(extent);
}

/// Also those that a child held when they were freed.
void SharedHeap::give_back(std::vector<Extent> extents) {
  std::unique_lock lock(Forks::instance().mutex);
  extents.insert(extents.end(), inherited_.begin(), inherited_.end());
  inherited_.clear();
  for (const Extent extent : extents) {
    lock.unlock();
    const bool is_held = is_held_by_child(extent);
    const bool is_stale = !is_held && !drop_pages(extent);
    lock.lock();
    has_stale_pages_ = has_stale_pages_ || is_stale;
    if (is_held) {
      inherited_.push_back(extent);
    } else {
      reserved_.erase(extent.offset);
    }
  }
}

bool SharedHeap::is_held_by_child(Extent extent) const {
  struct flock range = lock_on(F_WRLCK, extent.offset, extent.bytes);
  return ::fcntl(file_.get(), F_OFD_GETLK, &range) == 0 && range.l_type != F_UNLCK;
}

/// From every process that maps them.
bool SharedHeap::drop_pages(Extent extent) const {
  return ::fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                     static_cast<off_t>(extent.offset), static_cast<off_t>(extent.bytes)) == 0;
}

SharedHeap::Blocks::const_iterator SharedHeap::block_around(const std::byte* address) const {
  auto block = blocks_.upper_bound(address);
  if (block == blocks_.begin()) return blocks_.end();
  --block;
  return std::less()(address, block->first + block->second.bytes) ? block : blocks_.end();
}

std::optional<std::size_t> SharedHeap::offset_of(std::span<const std::byte> memory) const {
  const std::scoped_lock lock(Forks::instance().mutex);
  const auto block = block_around(memory.data());
  if (block == blocks_.end()) return std::nullopt;
  const auto within = static_cast<std::size_t>(memory.data() - block->first);
  if (within + memory.size() > block->second.bytes) return std::nullopt;
  return block->second.offset + within;
}

bool SharedHeap::make_private(std::span<std::byte> memory) {
  const std::scoped_lock lock(Forks::instance().mutex);
  const auto block = block_around(memory.data());
  if (block == blocks_.end()) return true;
  const auto [start, whole] = *block;
  const std::size_t page = page_bytes();
  const auto within = static_cast<std::size_t>(memory.data() - start);
  const std::size_t first = (within + page - 1) / page * page;
  const std::size_t end = std::min(whole.bytes, (within + memory.size()) / page * page);
  if (first >= end) return true;
  const Extent part{whole.offset + first, end - first};
  void* const copy = ::mmap(nullptr, part.bytes, read_write, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (copy == MAP_FAILED) return false;
  std::memcpy(copy, start + first, part.bytes);
  if (::mremap(copy, part.bytes, part.bytes, MREMAP_MAYMOVE | MREMAP_FIXED, start + first) ==
      MAP_FAILED) {
    ::munmap(copy, part.bytes);
    return false;
  }
  if (!is_held_by_child(part)) std::ignore = drop_pages(part);
  blocks_.erase(block);
  if (first > 0) blocks_.emplace(start, Extent{whole.offset, first});
  if (end < whole.bytes)
    blocks_.emplace(start + end, Extent{whole.offset + end, whole.bytes - end});
  return true;
}

}  // namespace instep::os
