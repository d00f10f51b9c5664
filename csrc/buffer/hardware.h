// The two things that the buffer asks of the processor beyond plain C++.
#pragma once

namespace fastdt::buffer {

// Prefetches into the L2 cache, which can have far more loads in flight than the L1 cache.
inline void prefetch_line(const void* address) {
  __builtin_prefetch(address, 0, 2);
  asm volatile("");  // GCC deletes calls to a function whose only effect is to prefetch
}

// Runs `work`, with all that it inlines compiled for AVX2 if the processor has it. Fused
// multiply-adds are left out, so the results are the same either way.
#ifdef __x86_64__
template <typename Work>
[[gnu::target("avx2"), gnu::flatten]] auto with_avx2(Work& work) {
  return work();
}
#endif

template <typename Work>
auto vectorized(Work work) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return with_avx2(work);
#endif
  return work();
}

}  // namespace fastdt::buffer
