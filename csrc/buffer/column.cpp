#include "buffer/column.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <system_error>

#include "buffer/episodes.h"

namespace fastdt::buffer {
namespace {

constexpr int64_t kMaxBytes = int64_t{1} << 44;
constexpr int64_t kHugePageBytes = 2 << 20;

[[noreturn]] void fail(const char* what) {
  throw std::system_error(errno, std::generic_category(), what);
}

// No swap space is reserved, so the kernel grants a mapping that is larger than the memory.
std::byte* map(void* address, size_t bytes, int flags, int descriptor, int64_t offset) {
  void* mapping = mmap(address, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE | flags,
                       descriptor, offset);
  if (mapping == MAP_FAILED) fail("cannot map the buffer's memory");
  return static_cast<std::byte*>(mapping);
}

void read_fully(const FileRange& file, std::byte* target, int64_t bytes) {
  for (int64_t done = 0; done < bytes;) {
    const int64_t wanted = std::min<int64_t>(bytes - done, 1 << 30);
    const ssize_t got = pread(file.descriptor, target + done, wanted, file.offset + done);
    if (got == 0) refuse("the file is cut short");
    if (got < 0 && errno != EINTR) fail("cannot read the buffer's file");
    if (got > 0) done += got;
  }
}

}  // namespace

Column::Column(int64_t rows, int64_t row_bytes) : rows_(rows), row_bytes_(row_bytes) {
  if (rows > kMaxBytes / row_bytes) {
    refuse("a capacity of ", rows, " steps of ", row_bytes, " bytes is past the limit of 16 TiB");
  }
  mapping_bytes_ = rows * row_bytes + sysconf(_SC_PAGESIZE);  // `load` may start inside a page
  data_ = mapping_ = map(nullptr, mapping_bytes_, MAP_ANONYMOUS, -1, 0);
#ifdef MADV_HUGEPAGE
  // With small pages, each random window also misses the TLB.
  if (rows * row_bytes > kHugePageBytes) madvise(mapping_, mapping_bytes_, MADV_HUGEPAGE);
#endif
}

Column::~Column() { munmap(mapping_, mapping_bytes_); }

void Column::load(const FileRange& file, int64_t count) {
  const int64_t bytes = count * row_bytes_;
  struct stat status;
  if (fstat(file.descriptor, &status) != 0) fail("cannot read the buffer's file");
  // Touching a mapped page past the end of its file would kill the process.
  if (file.offset < 0 || file.offset > status.st_size - bytes) refuse("the file is cut short");
  if (row_bytes_ % 4 == 0 && file.offset % 4 != 0) refuse("the file's arrays are misaligned");
  if (!file.map || bytes == 0) return read_fully(file, data_, bytes);

  const int64_t page = sysconf(_SC_PAGESIZE), skipped = file.offset % page;
  map(mapping_, skipped + bytes, MAP_FIXED, file.descriptor, file.offset - skipped);
  data_ = mapping_ + skipped;
  // Reading ahead pays only if the pages can stay in memory until a later batch wants them.
  if (bytes / page > sysconf(_SC_PHYS_PAGES) / 2) madvise(mapping_, skipped + bytes, MADV_RANDOM);
}

void Column::write(int64_t position, int64_t count, const void* source) {
  for_each_run(position, count, [&](std::byte* rows, int64_t n, int64_t before) {
    std::memcpy(rows, static_cast<const std::byte*>(source) + before * row_bytes_, n * row_bytes_);
  });
}

}  // namespace fastdt::buffer
