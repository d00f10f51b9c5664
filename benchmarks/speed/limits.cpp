// The processor's limits, free of any engine code. Compiled for this machine by limits.py.
#include <cstddef>

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
constexpr int kChains = 12;  // enough independent sums to fill the pipelines
typedef float Vec __attribute__((vector_size(4 * kLanes)));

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

extern "C" float multiply_add(const Vec* data, std::size_t count) {
  Vec sums[kChains];
  for (int c = 0; c < kChains; ++c) sums[c] = data[c];
  const Vec a = data[kChains], b = data[kChains + 1];
  for (std::size_t i = 0; i < count / (kChains * kLanes); ++i) {
#pragma GCC unroll 16
    for (int c = 0; c < kChains; ++c) sums[c] = sums[c] * a + b;
  }
  return total(sums);
}
