// Notices when a file is overwritten in place while a buffer has it memory-mapped.
#pragma once

#include <signal.h>
#include <sys/stat.h>

#include <atomic>
#include <cstddef>
#include <span>
#include <vector>

namespace fastdt::buffer {

// A mapping shows whatever its file holds now, and touching a page past the file's end raises
// SIGBUS. Within `access`, that signal is caught and leads to an exception.
class MappedFile {
 public:
  // `mappings` are the address ranges into which the file is mapped.
  MappedFile(int descriptor, std::vector<std::span<const std::byte>> mappings);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  // Runs `work`, which uses the mappings. Throws if the file changed before or during it.
  template <typename Work>
  void access(Work work) const {
    check();
    {
      const Access scope(this);
      work();
    }
    check();
  }

 private:
  struct Access {
    explicit Access(const MappedFile* file);
    ~Access();
  };

  static void on_bus_error(int signal, siginfo_t* info, void* context);
  void check() const;

  int descriptor_;
  struct stat opened_;
  std::vector<std::span<const std::byte>> mappings_;
  mutable std::atomic<bool> damaged_ = false;
};

}  // namespace fastdt::buffer
