#if defined(__x86_64__)
#define FASTDT_INTEGER_TABLE kAvx512VnniIntegers
#define FASTDT_TARGET "avx2,fma,bmi,popcnt,avx512f,avx512dq,avx512bw,avx512vnni"
#define FASTDT_LANES 16
#define FASTDT_VNNI(name, sums, a, b) asm(#name " %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b))
#include "simd/table-inl.h"
#endif
