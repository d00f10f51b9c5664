// Memory that is claimed once, at load, so that no step allocates or takes a page fault.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace fastdt {

// Hands out zeroed, cache-line-aligned blocks in address order. Each is followed by spare bytes,
// because kernels read up to a vector past a row's end.
class Arena {
 public:
  // Maps about `expected_bytes` in one piece, on huge pages if it is large. take() maps more if
  // that runs out.
  explicit Arena(std::size_t expected_bytes);
  Arena(const Arena&) = delete;
  ~Arena();

  float* take(std::size_t n_floats);

 private:
  void map(std::size_t bytes);

  std::vector<std::span<std::byte>> mappings_;
  std::span<std::byte> free_;
};

// Zeroed memory whose pages exist only once they are written, except for the first 16 MB.
class LazyMemory {
 public:
  explicit LazyMemory(std::size_t bytes);
  LazyMemory(const LazyMemory&) = delete;
  ~LazyMemory();

  void* data() const { return data_; }

 private:
  const std::size_t size_;
  void* const data_;
};

// While one exists, what its thread claims may add up to at most `bytes`.
class MemoryBudget {
 public:
  explicit MemoryBudget(double bytes);
  MemoryBudget(const MemoryBudget&) = delete;
  ~MemoryBudget();
};

// Throws std::length_error if this machine, or the rest of the budget, could not hold `bytes`.
void require_memory(double bytes);
// The same, and takes them out of the budget.
void claim_memory(double bytes);
// The machine's memory.
double usable_memory();
// Lowers it, for example to a container's. Call it before any engine exists.
void limit_memory(double bytes);

}  // namespace fastdt
