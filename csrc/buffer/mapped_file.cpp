#include "buffer/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "buffer/episodes.h"

namespace fastdt::buffer {
namespace {

thread_local std::atomic<const MappedFile*> accessed = nullptr;
struct sigaction previous_action;
const uintptr_t page_bytes = sysconf(_SC_PAGESIZE);

}  // namespace

MappedFile::MappedFile(int descriptor, std::vector<std::span<const std::byte>> mappings)
    : descriptor_(fcntl(descriptor, F_DUPFD_CLOEXEC, 0)), mappings_(std::move(mappings)) {
  if (descriptor_ < 0 || fstat(descriptor_, &opened_) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot keep the buffer's file open");
  }
  [[maybe_unused]] static const int installed = [] {
    struct sigaction action = {};
    action.sa_sigaction = on_bus_error;
    action.sa_flags = SA_SIGINFO;
    return sigaction(SIGBUS, &action, &previous_action);
  }();
}

MappedFile::~MappedFile() { close(descriptor_); }

MappedFile::Access::Access(const MappedFile* file) { accessed = file; }
MappedFile::Access::~Access() { accessed = nullptr; }

void MappedFile::on_bus_error(int signal, siginfo_t* info, void*) {
  const auto address = reinterpret_cast<uintptr_t>(info->si_addr);
  if (const MappedFile* file = accessed) {
    for (const auto mapping : file->mappings_) {
      if (address - reinterpret_cast<uintptr_t>(mapping.data()) >= mapping.size()) continue;
      // The faulting instruction runs again, on a page of zeros.
      file->damaged_ = true;
      void* page = reinterpret_cast<void*>(address - address % page_bytes);
      const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
      if (mmap(page, page_bytes, PROT_READ | PROT_WRITE, flags, -1, 0) != MAP_FAILED) return;
    }
  }
  // Any other bus error is handled as it was before.
  sigaction(signal, &previous_action, nullptr);
  raise(signal);
}

void MappedFile::check() const {
  // Unlike the change time, the modification time stays when the file is renamed or unlinked.
  struct stat now;
  if (damaged_ || fstat(descriptor_, &now) != 0 || now.st_size != opened_.st_size ||
      now.st_mtim.tv_sec != opened_.st_mtim.tv_sec ||
      now.st_mtim.tv_nsec != opened_.st_mtim.tv_nsec) {
    damaged_ = true;
    refuse("the buffer's memory-mapped file was overwritten in place or can no longer be read. ",
           "Load it again, and replace such a file by renaming another onto it (mv, not cp)");
  }
}

}  // namespace fastdt::buffer
