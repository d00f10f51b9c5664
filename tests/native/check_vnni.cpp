// The AVX-VNNI kernels with their two instructions emulated, so that any AVX2 processor checks
// them.
#include "check.h"

#if defined(__x86_64__)
#include <immintrin.h>

#include <cstdint>
#include <cstring>

namespace {

// Each 32-bit lane adds the products of its elements of `a` and `b`, and wraps around.
template <typename A, typename B>
__attribute__((target("avx2"), noinline)) __m256i add_products(__m256i sums, __m256i a, __m256i b) {
  constexpr int kCount = sizeof a / sizeof(A);
  A left[kCount];
  B right[kCount];
  std::memcpy(left, &a, sizeof a);
  std::memcpy(right, &b, sizeof b);
  auto lanes = (__v8su)sums;
  for (int i = 0; i < kCount; ++i) lanes[i * 8 / kCount] += left[i] * right[i];
  return (__m256i)lanes;
}

constexpr auto emulated_vpdpwssd = add_products<std::int16_t, std::int16_t>;
constexpr auto emulated_vpdpbusd = add_products<std::uint8_t, std::int8_t>;

}  // namespace

// This comes before the target is switched, since it must run on any processor.
namespace fastdt::simd {
extern const IntegerKernels kEmulatedVnniIntegers;
}

void check_emulated_vnni() {
  for (const fastdt::simd::Kernels* available : fastdt::simd::available_kernels()) {
    if (std::strcmp(available->name, "avx2") != 0) continue;
    fastdt::simd::Kernels kernels = *available;
    kernels.integer = &fastdt::simd::kEmulatedVnniIntegers;
    check_integer_kernels(kernels);
    std::printf("emulated avx_vnni kernels agree\n");
  }
}

#define FASTDT_INTEGER_TABLE kEmulatedVnniIntegers
#define FASTDT_TARGET "avx2,fma,bmi,popcnt"
#define FASTDT_LANES 8
#define FASTDT_VNNI(name, sums, a, b) \
  sums = (Words)emulated_##name((__m256i)sums, (__m256i)a, (__m256i)b)
#include "simd/table-inl.h"
#else
void check_emulated_vnni() {}
#endif
