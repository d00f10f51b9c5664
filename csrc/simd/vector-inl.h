// One vector type, through the compiler's vector extensions, and the maths on it.

constexpr int kLanes = FASTDT_LANES;
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kRounder = 12582912.f;  // 1.5 * 2^23: adding it leaves a whole number

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef std::int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

FASTDT_INLINE Vec splat(float x) { return x - Vec{}; }
FASTDT_INLINE Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
FASTDT_INLINE void store(float* to, Vec v) { *reinterpret_cast<UnalignedVec*>(to) = v; }

// Prefetches into the L1 cache if the line is needed soon, and otherwise into the L2 cache.
template <bool kSoon>
FASTDT_INLINE void prefetch(const float* line) {
  __builtin_prefetch(line, 0, kSoon ? 3 : 2);
}

FASTDT_INLINE Ints lane_index() {
  Ints index{};
  FASTDT_UNROLL for (int i = 0; i < kLanes; ++i) index[i] = i;
  return index;
}

// Zeroes all but the first `count` lanes. `count` may exceed the number of lanes.
FASTDT_INLINE Vec keep_first(Vec v, int count) { return lane_index() < count ? v : Vec{}; }

FASTDT_INLINE Vec load_first(const float* from, int count) {
  return count >= kLanes ? load(from) : keep_first(load(from), count);
}

// Writes `count` lanes from `first` on. It does not touch the other floats, which another thread
// may be writing.
FASTDT_INLINE void store_lanes(float* to, Vec v, int first, int count) {
  if (count >= kLanes) return store(to, v);
#if FASTDT_LANES == 16
  _mm512_mask_storeu_ps(to, ((1u << count) - 1) << first, v);
#elif FASTDT_LANES == 8
  _mm256_maskstore_ps(to, (__m256i)((Words)(lane_index() - first) < unsigned(count)), v);
#else
  FASTDT_UNROLL for (int i = 0; i < kLanes; ++i) {
    if (unsigned(i - first) < unsigned(count)) to[i] = v[i];
  }
#endif
}

FASTDT_INLINE void store_first(float* to, Vec v, int count) { store_lanes(to, v, 0, count); }

// A NaN in `b` is returned, so that an overflow is never mistaken for a result.
FASTDT_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
FASTDT_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }

// Bit i is set if lane i is not zero.
FASTDT_INLINE std::uint64_t nonzero_lanes(Vec v) {
#if FASTDT_LANES == 16
  return _mm512_cmp_ps_mask(v, Vec{}, _CMP_NEQ_UQ);
#elif FASTDT_LANES == 8
  return _mm256_movemask_ps((Vec)(v != 0));
#else
  const Ints bits = (v != 0) & Ints{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

using EachLane = std::make_integer_sequence<int, kLanes>;

// Lane i of the result is lane kSource[i] of `a` followed by `b`.
template <int... kSource>
FASTDT_INLINE Vec shuffle(Vec a, Vec b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, kSource...);
#else
  return __builtin_shuffle(a, b, Ints{kSource...});
#endif
}

template <int kDistance, int... kLane>
FASTDT_INLINE Vec swap_lanes(Vec v, std::integer_sequence<int, kLane...>) {
  return shuffle<(kLane ^ kDistance)...>(v, v);
}

// Swaps the off-diagonal squares of side kSide, and then those inside every square.
template <int kSide = kLanes / 2, int... kLane>
FASTDT_INLINE void transpose(Vec (&rows)[kLanes], std::integer_sequence<int, kLane...> lanes) {
  FASTDT_UNROLL for (int i = 0; i < kLanes; ++i) {
    if (i & kSide) continue;
    const Vec upper = rows[i], lower = rows[i + kSide];
    rows[i] = shuffle<(kLane & kSide ? kLanes + kLane - kSide : kLane)...>(upper, lower);
    rows[i + kSide] = shuffle<(kLane & kSide ? kLanes + kLane : kLane + kSide)...>(upper, lower);
  }
  if constexpr (kSide > 1) transpose<kSide / 2>(rows, lanes);
}

// Every lane gets the sum, or the maximum, of the lanes that lie a multiple of kPeriod from it.
template <bool kMax, int kPeriod = 1, int kDistance = kLanes / 2>
FASTDT_INLINE Vec across_lanes(Vec v) {
  if constexpr (kDistance < kPeriod) {
    return v;
  } else {
    const Vec other = swap_lanes<kDistance>(v, EachLane{});
    return across_lanes<kMax, kPeriod, kDistance / 2>(kMax ? max(v, other) : v + other);
  }
}
FASTDT_INLINE Vec sum_of_lanes(Vec v) { return across_lanes<false>(v); }
FASTDT_INLINE Vec max_of_lanes(Vec v) { return across_lanes<true>(v); }

// e^x for x <= 0, to about 2 ulp. Results under e^-60 are zero: denormals are slow.
FASTDT_INLINE Vec exp_of_negative(Vec x) {
  const Vec shifted = x * 1.44269504f + kRounder;
  const Vec n = shifted - kRounder;
  const Vec r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts
  Vec series = splat(1.f / 720);
  series = series * r + 1.f / 120;
  series = series * r + 1.f / 24;
  series = series * r + 1.f / 6;
  series = series * r + 0.5f;
  series = series * r + 1.f;
  series = series * r + 1.f;
  const Vec power_of_two = (Vec)(((Words)shifted << 23) + (127u << 23));
  return x < -60.f ? Vec{} : series * power_of_two;
}

FASTDT_INLINE Vec magnitude(Vec x) { return (Vec)((Words)x & 0x7fffffffu); }

FASTDT_INLINE Vec sigmoid(Vec x) {
  const Vec small = exp_of_negative(-magnitude(x));
  return (x < 0 ? small : splat(1)) / (1 + small);
}

FASTDT_INLINE Vec tanh(Vec x) { return 2 * sigmoid(2 * x) - 1; }

// The normal distribution function, by Abramowitz and Stegun 26.2.17 (error under 7.5e-8).
FASTDT_INLINE Vec normal_cdf(Vec x) {
  const Vec t = 1 / (1 + 0.2316419f * magnitude(x));
  Vec series = t * 1.330274429f - 1.821255978f;
  series = series * t + 1.781477937f;
  series = series * t - 0.356563782f;
  series = series * t + 0.319381530f;
  const Vec tail = series * t * 0.398942280f * exp_of_negative(-0.5f * x * x);
  return x < 0 ? tail : 1 - tail;
}
