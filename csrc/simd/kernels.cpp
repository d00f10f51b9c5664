#include "simd/kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace fastdt::simd {

extern const Kernels kAvx512Bf16, kAvx512, kAvx2, kBaseline;
extern const IntegerKernels kAvx512VnniIntegers, kAvx512Integers, kAvxVnniIntegers, kAvx2Integers,
    kNeonDotIntegers, kBaselineIntegers;

namespace {

#if defined(__x86_64__)
bool has_avx_vnni() {  // not every compiler's __builtin_cpu_supports knows it
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax >> 4 & 1;
}
#endif

std::vector<Kernels> detect() {
  std::vector<Kernels> found;
  const auto add = [&](const Kernels& floats, const IntegerKernels& integers,
                       const char* name = nullptr) {
    found.push_back(floats);
    found.back().integer = &integers;
    if (name) found.back().name = name;
  };
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("bmi")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw")) {
      if (__builtin_cpu_supports("avx512vnni")) {
        if (__builtin_cpu_supports("avx512bf16")) add(kAvx512Bf16, kAvx512VnniIntegers);
        add(kAvx512, kAvx512VnniIntegers, "avx512_vnni");
      }
      add(kAvx512, kAvx512Integers);
    }
    if (has_avx_vnni()) add(kAvx2, kAvxVnniIntegers, "avx_vnni");
    add(kAvx2, kAvx2Integers);
  }
#elif defined(__ARM_FEATURE_DOTPROD)
  add(kBaseline, kNeonDotIntegers, "neon_dot");
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) add(kBaseline, kNeonDotIntegers, "neon_dot");
#endif
  add(kBaseline, kBaselineIntegers);
  return found;
}

}  // namespace

std::vector<const Kernels*> available_kernels() {
  // It is never freed, since a worker may still be running while the process exits.
  static const auto& tables = *new std::vector(detect());
  std::vector<const Kernels*> found;
  for (const Kernels& table : tables) found.push_back(&table);
  return found;
}

}  // namespace fastdt::simd
