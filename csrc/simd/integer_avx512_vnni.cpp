#if defined(__x86_64__)
#define FASTDT_INTEGER_TABLE kAvx512VnniIntegers
#define FASTDT_TARGET "avx2,fma,bmi,popcnt,avx512f,avx512dq,avx512bw,avx512vnni"
#define FASTDT_LANES 16
#define FASTDT_VNNI(name) _mm512_##name##_epi32
#include "simd/table-inl.h"
#endif
