// The integer dot products of each instruction set. A 32-bit word holds two 16-bit values or four
// 8-bit ones, and each lane adds the products of one word of activations and one of weights.
//
// Several are assembly because, given intrinsics, GCC reorders and copies a tile's sums until it
// runs out of registers.

// NEON's dot product takes operands of one signedness, so there 128 is added to each 8-bit weight.
#if defined(FASTDT_NEON_DOT)
constexpr int kWeightOffset = 128;
#else
constexpr int kWeightOffset = 0;
#endif

typedef std::uint16_t Halves __attribute__((vector_size(4 * kLanes)));
typedef std::int16_t SignedHalves __attribute__((vector_size(4 * kLanes)));
typedef std::uint8_t Bytes __attribute__((vector_size(4 * kLanes)));

#if defined(__x86_64__) && FASTDT_LANES == 16
using Register = __m512i;
#define FASTDT_X86(name) _mm512_##name
#elif defined(__x86_64__) && FASTDT_LANES == 8
using Register = __m256i;
#define FASTDT_X86(name) _mm256_##name
#elif defined(__x86_64__)
using Register = __m128i;
#define FASTDT_X86(name) _mm_##name
#endif

// On AMD's cores a float broadcast takes no vector unit, while an integer one does.
FASTDT_INLINE Words broadcast(const std::uint32_t& word) {
#if defined(__x86_64__) && FASTDT_LANES > 4
  Words words;
  asm("vbroadcastss %1, %0" : "=v"(words) : "m"(word));
  return words;
#elif defined(__aarch64__)
  Words words;
  asm volatile("ld1r {%0.4s}, %1" : "=w"(words) : "Q"(word));
  return words;
#else
  return Words{} + word;
#endif
}

FASTDT_INLINE Words add_in_place(Words sums, Words terms) {
#if defined(__x86_64__) && FASTDT_LANES > 4
  asm("vpaddd %1, %0, %0" : "+v"(sums) : "v"(terms));
  return sums;
#else
  return sums + terms;
#endif
}

FASTDT_INLINE Words add_int16_dot(Words sums, Words a, Words b) {
#if defined(FASTDT_VNNI)
  FASTDT_VNNI(vpdpwssd, sums, a, b);
  return sums;
#elif defined(__x86_64__)
  return add_in_place(sums, (Words)FASTDT_X86(madd_epi16)((Register)a, (Register)b));
#elif defined(__aarch64__)
  asm volatile("smlal %0.4s, %1.4h, %3.h[0]\n smlal %0.4s, %2.4h, %3.h[1]"
               : "+&w"(sums)
               : "w"(vmovn_u32((uint32x4_t)b)), "w"(vshrn_n_u32((uint32x4_t)b, 16)), "x"(a));
  return sums;
#else
  return sums + (Words)(((Ints)(a << 16) >> 16) * ((Ints)(b << 16) >> 16)) +
         (Words)(((Ints)a >> 16) * ((Ints)b >> 16));
#endif
}

// The activations `a` are unsigned. In both functions they are the same in every lane.
FASTDT_INLINE Words add_int8_dot(Words sums, Words a, Words b) {
#if defined(FASTDT_VNNI)
  FASTDT_VNNI(vpdpbusd, sums, a, b);
  return sums;
#elif defined(FASTDT_NEON_DOT)
  asm volatile("udot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b));
  return sums;
#elif defined(__x86_64__) && FASTDT_LANES > 4
  // These sums of two products cannot saturate: see int8_weight_scaling.
  const auto pairs = (Words)FASTDT_X86(maddubs_epi16)((Register)a, (Register)b);
  return add_int16_dot(sums, pairs, Words{} + 0x10001);
#else
  sums = add_int16_dot(sums, a & 0xff00ff, (Words)((SignedHalves)((Halves)b << 8) >> 8));
  return add_int16_dot(sums, (Words)((Halves)a >> 8), (Words)((SignedHalves)b >> 8));
#endif
}

template <Packing kPacking>
FASTDT_INLINE Words add_dot(Words sums, Words a, Words b) {
  return kPacking == Packing::kInt16 ? add_int16_dot(sums, a, b) : add_int8_dot(sums, a, b);
}

// a * b + c. The compiler would fuse these for some rows of a tile and not for others.
FASTDT_INLINE Vec multiply_add(Vec a, Vec b, Vec c) {
#if defined(__x86_64__) && FASTDT_LANES > 4
  return FASTDT_X86(fmadd_ps)(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}
