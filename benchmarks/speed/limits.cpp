// The processor's limits, free of any engine code. limits.py times them.
#include <cstddef>

#if defined(__x86_64__)
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

#if defined(__AVX512BW__)
constexpr int kLanes = 16;
#define X86(name) _mm512_##name
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#define X86(name) _mm256_##name
#else
constexpr int kLanes = 4;
#define X86(name) _mm_##name
#endif
constexpr int kChains = 12;  // enough independent sums to fill the pipelines
typedef float Vec __attribute__((vector_size(4 * kLanes)));

// Each adds 2 products of int16, or 4 of int8, to every 32-bit sum, in the fewest instructions.
#if defined(__x86_64__)
typedef long long Ints __attribute__((vector_size(4 * kLanes)));
#define OPAQUE(x) asm volatile("" : "+v"(x))
#if defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && !defined(__AVX512BW__))
static Ints dot_int16(Ints sums, Ints a, Ints b) { return X86(dpwssd_epi32)(sums, a, b); }
static Ints dot_int8(Ints sums, Ints a, Ints b) { return X86(dpbusd_epi32)(sums, a, b); }
#else
static Ints dot_int16(Ints sums, Ints a, Ints b) {
  return X86(add_epi32)(sums, X86(madd_epi16)(a, b));
}
static Ints dot_int8(Ints sums, Ints a, Ints b) {
  return dot_int16(sums, X86(maddubs_epi16)(a, b), X86(set1_epi16)(1));
}
#endif
#else
using Ints = int32x4_t;
#define OPAQUE(x) asm volatile("" : "+w"(x))
static Ints dot_int16(Ints sums, Ints a, Ints b) {
  const int16x8_t x = vreinterpretq_s16_s32(a), y = vreinterpretq_s16_s32(b);
  return vmlal_high_s16(vmlal_s16(sums, vget_low_s16(x), vget_low_s16(y)), x, y);
}
static Ints dot_int8(Ints sums, Ints a, Ints b) {
  const int8x16_t x = vreinterpretq_s8_s32(a), y = vreinterpretq_s8_s32(b);
#if defined(__ARM_FEATURE_DOTPROD)
  return vdotq_s32(sums, x, y);
#else
  return vpadalq_s16(sums, vmlal_high_s8(vmull_s8(vget_low_s8(x), vget_low_s8(y)), x, y));
#endif
}
#endif

static Vec dot_float32(Vec sums, Vec a, Vec b) { return sums + a * b; }

static float total(const Vec* sums) {
  float sum = 0;
  for (int i = 0; i < kChains * kLanes; ++i) sum += sums[i / kLanes][i % kLanes];
  return sum;
}

extern "C" float read_once(const Vec* data, std::size_t bytes) {
  Vec sums[kChains] = {};
  for (std::size_t i = 0; i + kChains <= bytes / sizeof(Vec); i += kChains) {
#pragma GCC unroll 16
    for (int c = 0; c < kChains; ++c) sums[c] += data[i + c];
  }
  return total(sums);
}

// Backwards, so that what a step reads first is in the nearest cache.
extern "C" void warm(const volatile char* data, std::size_t bytes) {
  for (std::size_t line = bytes / 64; line-- > 0;) static_cast<void>(data[64 * line]);
}

template <int kProductsPerLane, typename V, V (*dot)(V, V, V)>
static void multiply_add(const V* data, std::size_t count) {
  V sums[kChains], a = data[kChains];
  const V b = data[kChains + 1];
#pragma GCC unroll 16
  for (int c = 0; c < kChains; ++c) sums[c] = data[c];
  for (std::size_t i = 0; i < count / (kChains * kLanes * kProductsPerLane); ++i) {
#pragma GCC unroll 16
    for (int c = 0; c < kChains; ++c) {
      OPAQUE(a);  // Otherwise the compiler would multiply once,
      sums[c] = dot(sums[c], a, b);
      OPAQUE(sums[c]);  // or drop the sums.
    }
  }
}

extern "C" void multiply_add_float32(const Vec* data, std::size_t count) {
  multiply_add<1, Vec, dot_float32>(data, count);
}

extern "C" void multiply_add_int16(const Ints* data, std::size_t count) {
  multiply_add<2, Ints, dot_int16>(data, count);
}

extern "C" void multiply_add_int8(const Ints* data, std::size_t count) {
  multiply_add<4, Ints, dot_int8>(data, count);
}
