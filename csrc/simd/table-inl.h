// Compiles the kernels for the instruction set that the including file describes.
//
// Library headers are included before the target is switched, and everything after that has
// internal linkage. Otherwise the linker could pick, say, the AVX-512 copy of an inline function
// for code that must run on any processor.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <memory>
#include <type_traits>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "simd/kernels.h"
#include "simd/training.h"

#define FASTDT_PRAGMA_TEXT(text) _Pragma(#text)
#define FASTDT_PRAGMA(text) FASTDT_PRAGMA_TEXT(text)
#define FASTDT_UNROLL _Pragma("GCC unroll 16")
#define FASTDT_INLINE inline __attribute__((always_inline))

#if defined(FASTDT_TARGET) && defined(__clang__)
FASTDT_PRAGMA(clang attribute push(__attribute__((target(FASTDT_TARGET))), apply_to = function))
#elif defined(FASTDT_TARGET)
FASTDT_PRAGMA(GCC target(FASTDT_TARGET))
#endif

namespace fastdt::simd {
namespace {
#include "simd/vector-inl.h"
// Each of these builds on those before it. The empty comments keep clang-format from sorting them.
#include "simd/elementwise-inl.h"
//
#include "simd/tiles-inl.h"
}  // namespace

// The two tables are compiled apart, since instruction sets that differ in one often share the
// other.
#if defined(FASTDT_INTEGER_TABLE)
namespace {
#include "simd/dot-inl.h"
//
#include "simd/quantise-inl.h"
//
#include "simd/integer-matmul-inl.h"
}  // namespace

extern const IntegerKernels FASTDT_INTEGER_TABLE = {pack_integers, quantise, integer_linear};
#else
namespace {
#include "simd/rowwise-inl.h"
//
#include "simd/matmul-inl.h"
//
#include "simd/attention-inl.h"
#include "simd/checksum-inl.h"
#include "simd/paths-inl.h"
#include "simd/training-inl.h"
//
#include "simd/relu-conv-inl.h"
#include "simd/training-block-inl.h"

constexpr TrainingKernels kTraining = {
    multiply_matrices,  attend_window, attend_window_backward, relu_conv,
    relu_conv_backward, run_block,     run_block_backward};
}  // namespace

extern const Kernels FASTDT_TABLE = {
    .name = FASTDT_NAME,
    .lanes = kLanes,
    .dense_panel_width = kTileVectors * kLanes,
    .sparse_panel_width = kSparseVectors * kLanes,
    .linear = linear,
    .norm = norm,
    .activate = activate,
    .apply = apply,
    .reduce = reduce,
    .gather = gather,
    .scan = scan,
    .gate = gate,
    .add = add,
    .gather_patch = gather_patch,
    .append = append,
    .attend = attend,
    .attend_paths = attend_paths,
    .checksum = checksum,
    .training = &kTraining,
};
#endif
}  // namespace fastdt::simd

#if defined(FASTDT_TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif
