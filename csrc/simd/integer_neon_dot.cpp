#if defined(__aarch64__)
#define FASTDT_INTEGER_TABLE kNeonDotIntegers
#define FASTDT_TARGET "arch=armv8.2-a+dotprod"
#define FASTDT_LANES 4
#define FASTDT_NEON_DOT
#include "simd/table-inl.h"
#endif
