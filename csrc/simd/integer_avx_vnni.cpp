#if defined(__x86_64__)
#define FASTDT_INTEGER_TABLE kAvxVnniIntegers
#define FASTDT_TARGET "avx2,fma,bmi,popcnt,avxvnni"
#define FASTDT_LANES 8
#define FASTDT_VNNI(name, sums, a, b) \
  asm("%{vex%} " #name " %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b))
#include "simd/table-inl.h"
#endif
