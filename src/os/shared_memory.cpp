#include "os/shared_memory.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

namespace instep::os {

Fd create_shared_memory(const char* name, std::size_t bytes) {
  Fd file =
      Fd::checked(::memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING), "create shared memory");
  if (::ftruncate(file.get(), static_cast<off_t>(bytes)) != 0) fail("size shared memory");
  if (::fchmod(file.get(), S_IRUSR | S_IWUSR) != 0) fail("protect shared memory");
  // Touching a page beyond a shrunken file would be a SIGBUS in every rank.
  if (::fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) != 0) {
    fail("seal shared memory");
  }
  return file;
}

Mapping::Mapping(const Fd& file, Mode mode) {
  struct stat facts{};
  if (::fstat(file.get(), &facts) != 0) fail("measure shared memory");
  size_ = static_cast<std::size_t>(facts.st_size);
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
