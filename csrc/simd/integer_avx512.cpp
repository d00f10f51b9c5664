#if defined(__x86_64__)
#define FASTDT_INTEGER_TABLE kAvx512Integers
#define FASTDT_TARGET "avx2,fma,bmi,popcnt,avx512f,avx512dq,avx512bw"
#define FASTDT_LANES 16
#include "simd/table-inl.h"
#endif
