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

// Throws std::length_error if this machine could not hold `bytes`.
void require_memory(double bytes);
// Lowers that limit, for example to a container's. Call it before any engine exists.
void limit_memory(double bytes);

}  // namespace fastdt
