#include "program/arena.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <new>
#include <stdexcept>
#include <string>

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, size)
#define ASAN_UNPOISON_MEMORY_REGION(address, size)
#endif

namespace fastdt {
namespace {

constexpr std::size_t kLine = 64, kHugePage = 2 << 20, kSmallestMapping = 64 << 10;

std::size_t round_up(std::size_t size, std::size_t unit) { return (size + unit - 1) / unit * unit; }

double usable = static_cast<double>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);

thread_local double budget = INFINITY, claimed = 0;

void* map_pages(std::size_t size, int flags) {
  void* start =
      mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  return start;
}

}  // namespace

double usable_memory() { return usable; }
void limit_memory(double bytes) { usable = std::min(usable, bytes); }

MemoryBudget::MemoryBudget(double bytes) { budget = bytes, claimed = 0; }
MemoryBudget::~MemoryBudget() { budget = INFINITY; }

void require_memory(double bytes) {
  if (bytes <= usable && claimed + bytes <= budget) return;
  const auto megabytes = [](double size) {
    return std::to_string(std::int64_t(std::min(std::ceil(size / 1e6), 1e18))) + " MB";
  };
  if (bytes <= usable) {
    throw std::length_error("this policy needs at least " + megabytes(claimed + bytes) +
                            ", but memory_limit is " + megabytes(budget));
  }
  throw std::length_error("this policy needs " + megabytes(bytes) + ", but the machine has " +
                          megabytes(usable) + ": lower num_envs or the context");
}

void claim_memory(double bytes) {
  require_memory(bytes);
  claimed += bytes;
}

LazyMemory::LazyMemory(std::size_t bytes)
    : size_(bytes + 1), data_(map_pages(size_, MAP_NORESERVE)) {
  const std::size_t n_eager = std::min<std::size_t>(bytes, 16 << 20);
#if defined(MADV_POPULATE_WRITE)  // one call is quicker than a fault for each page
  if (madvise(data_, n_eager, MADV_POPULATE_WRITE) == 0) return;
#endif
  std::memset(data_, 0, n_eager);
}

LazyMemory::~LazyMemory() { munmap(data_, size_); }

Arena::Arena(std::size_t expected_bytes) { map(expected_bytes); }

Arena::~Arena() {
  for (const auto mapping : mappings_) {
    ASAN_UNPOISON_MEMORY_REGION(mapping.data(), mapping.size());
    munmap(mapping.data(), mapping.size());
  }
}

void Arena::map(std::size_t bytes) {
  // A pause between calls empties the TLB as well as the caches, and huge pages need fewer entries.
  const std::size_t unit = bytes >= kHugePage / 8 ? kHugePage : kSmallestMapping;
  const std::size_t size = round_up(bytes + 1, unit);
  claim_memory(size);
  void* start = map_pages(size + unit, 0);
  mappings_.emplace_back(static_cast<std::byte*>(start), size + unit);
  const auto address = reinterpret_cast<std::uintptr_t>(start);
  free_ = mappings_.back().subspan(round_up(address, unit) - address, size);
#if defined(MADV_HUGEPAGE)
  if (unit == kHugePage) madvise(free_.data(), size, MADV_HUGEPAGE);
#endif
  ASAN_POISON_MEMORY_REGION(free_.data(), size);
}

float* Arena::take(std::size_t n_floats) {
  const std::size_t used = n_floats * sizeof(float) + kLine;
  const std::size_t size = round_up(used, kLine) + kLine;  // the last line is never touched
  if (size > free_.size()) map(size);
  void* block = free_.data();
  free_ = free_.subspan(size);
  ASAN_UNPOISON_MEMORY_REGION(block, used);
  return static_cast<float*>(std::memset(block, 0, used));
}

}  // namespace fastdt
