#define FASTDT_INTEGER_TABLE kBaselineIntegers
#define FASTDT_LANES 4
#include "simd/table-inl.h"
