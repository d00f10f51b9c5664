#if defined(__x86_64__)
#define FASTDT_INTEGER_TABLE kAvx2Integers
#define FASTDT_TARGET "avx2,fma,bmi,popcnt"
#define FASTDT_LANES 8
#include "simd/table-inl.h"
#endif
