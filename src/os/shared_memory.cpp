#include "os/shared_memory.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <map>
#include <mutex>

namespace instep::os {
namespace {

Fd create_sealed(const char* name, std::size_t bytes, int seals) {
  Fd file =
      Fd::checked(::memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING), "create shared memory");
  if (::ftruncate(file.get(), static_cast<off_t>(bytes)) != 0) fail("size shared memory");
  if (::fchmod(file.get(), S_IRUSR | S_IWUSR) != 0) fail("protect shared memory");
  // Touching a page beyond a shrunken file would be a SIGBUS in every rank.
  if (::fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | seals) != 0) fail("seal shared memory");
  return file;
}

struct stat facts_of(const Fd& file) {
  struct stat facts{};
  if (::fstat(file.get(), &facts) != 0) fail("measure shared memory");
  return facts;
}

}  // namespace

Fd create_shared_memory(const char* name, std::size_t bytes) {
  return create_sealed(name, bytes, F_SEAL_GROW);
}

Fd create_growing_memory(const char* name) { return create_sealed(name, 0, 0); }

std::shared_ptr<const Fd> held_once(Fd file) {
  static std::mutex mutex;
  static auto* const held = new std::map<std::pair<unsigned, ino_t>, std::weak_ptr<const Fd>>;
  const std::scoped_lock lock(mutex);
  std::erase_if(*held, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<const Fd>& known = (*held)[{fork_generation(), facts_of(file).st_ino}];
  std::shared_ptr<const Fd> kept = known.lock();
  if (!kept) known = kept = std::make_shared<const Fd>(std::move(file));
  return kept;
}

Mapping::Mapping(const Fd& file, Mode mode)
    : Mapping(file, mode, static_cast<std::size_t>(facts_of(file).st_size)) {}

Mapping::Mapping(const Fd& file, Mode mode, std::size_t bytes) : size_(bytes) {
  const int protection = mode == Mode::write ? PROT_READ | PROT_WRITE : PROT_READ;
  void* const address = ::mmap(nullptr, size_, protection, MAP_SHARED, file.get(), 0);
  if (address == MAP_FAILED) fail("map shared memory");
  data_ = static_cast<std::byte*>(address);
  ::madvise(address, size_, MADV_DONTFORK);
}

Mapping::~Mapping() {
  if (data_ != nullptr && generation_ == fork_generation()) ::munmap(data_, size_);
}

}  // namespace instep::os
