#if defined(__x86_64__)
#define FASTDT_INTEGER_TABLE kAvxVnniIntegers
#define FASTDT_TARGET "avx2,fma,bmi,popcnt,avxvnni"
#define FASTDT_LANES 8
#define FASTDT_VNNI(name) _mm256_##name##_avx_epi32
#include "simd/table-inl.h"
#endif
