// The vectorised kernels, as a table of functions for each instruction set.
//
// Kernels write exactly the columns that they are given, but may read up to one vector past the end
// of a row. Callers keep that much spare memory after every buffer.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace fastdt::simd {

inline constexpr int kMaxLanes = 16;
inline constexpr int kTileRows = 6;

// Rounds up to whole vectors. The default suits every instruction set.
constexpr int padded(int count, int lanes = kMaxLanes) {
  return (count + lanes - 1) / lanes * lanes;
}

enum class Activation { kIdentity, kRelu, kGelu, kGeluTanh, kTanh, kSilu };

// The functions of fastdt/compiler/ops.py. They begin with the activations.
enum class Function {
  kIdentity,
  kRelu,
  kGelu,
  kGeluTanh,
  kTanh,
  kSilu,
  kSigmoid,
  kExp,
  kLog,
  kLog1p,
  kSqrt,
  kReciprocal,
  kAbs,
  kFloor,
  kSin,
  kCos,
  kErf,
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kPower,
  kMax,
  kMin,
  kLess,
  kGreater,
  kEqual,
  kKeepWhere
};

constexpr bool is_binary(Function function) { return function >= Function::kAdd; }

// A view of consecutive rows, from some column on.
struct Rows {
  float* data;
  std::ptrdiff_t stride;

  float* operator[](std::ptrdiff_t row) const { return data + row * stride; }
  Rows from(std::ptrdiff_t row, std::ptrdiff_t column = 0) const {
    return {data + row * stride + column, stride};
  }
};

enum class Packing {
  kDense,
  kSparseInput,  // wider panels, whose rows are skipped where the input is zero
  kBfloat16,     // each 32-bit word holds the weights of two consecutive inputs
  kInt16,        // likewise
  kInt8,         // each word holds four
};

constexpr bool is_integer(Packing packing) { return packing >= Packing::kInt16; }
constexpr int inputs_per_word(Packing packing) {
  return packing == Packing::kInt8 ? 4 : packing >= Packing::kBfloat16 ? 2 : 1;
}

// An integer product is summed in blocks of this many inputs, each with its own scales.
inline constexpr int kQuantisedInputs = 128;
// In a panel, each block begins with every output's step and, in int8, the sum of its weights.
constexpr int header_rows(Packing packing) { return packing == Packing::kInt8 ? 2 : 1; }

// One block of one row of activations. A value is step * (its integer - zero_point).
struct alignas(32) QuantisedBlock {
  std::uint32_t words[kQuantisedInputs / 2];
  std::uint64_t nonzero;  // a bit for each word
  float step, zero_point;
  std::uint32_t excess;  // what NEON's offset weights add to each of the row's sums
};

struct QuantisedRows {
  QuantisedBlock* data;
  std::ptrdiff_t stride;

  QuantisedBlock* operator[](std::ptrdiff_t row) const { return data + row * stride; }
  QuantisedRows from(std::ptrdiff_t row, std::ptrdiff_t block = 0) const {
    return {data + row * stride + block, stride};
  }
};

// A matrix cut into panels of output columns, each stored as [inputs][panel width], so that a
// product reads it front to back. The last panel and the bias are padded to whole vectors.
struct PackedWeights {
  const float* panels;
  const float* bias;
  int inputs, outputs, panel_width;
  Packing packing;

  int n_panels() const { return (outputs + panel_width - 1) / panel_width; }
  int n_blocks() const { return (inputs - 1) / kQuantisedInputs + 1; }
  // The rows of a panel that hold an integer block's weights. Their number is even.
  int block_words(int block) const {
    const int count = std::min(kQuantisedInputs, inputs - block * kQuantisedInputs);
    return ((count - 1) / (2 * inputs_per_word(packing)) + 1) * 2;
  }
  // All the rows of a panel.
  int depth() const {
    if (!is_integer(packing)) return (inputs - 1) / inputs_per_word(packing) + 1;
    const int last = n_blocks() - 1;
    return n_blocks() * header_rows(packing) + last * block_words(0) + block_words(last);
  }
};

struct Product {
  Rows source, target;
  int n_rows;
  Activation activation;
  bool accumulate;  // adds to the target
};

// One head's ring of keys and values. The token at position p lies in slot p % capacity.
struct HeadCache {
  float* keys;    // [capacity / lanes][size][lanes], so that a vector holds many tokens' scores
  float* values;  // [capacity][size]
  int capacity;   // a multiple of kMaxLanes
  int size;
};

// The positions that a query sees, both ends included.
struct KeyRange {
  std::int64_t first, last;
};

// One head's relative position terms, which are added to a score according to how far back the key
// lies. Entry `count` - 1 - d is for distance d, so that entries and positions run the same way.
struct Distances {
  const float* keys;  // laid out like a HeadCache's; may be null
  const float* bias;  // null if scores do not depend on distance
  int count;
};

struct Queries {
  Rows source, target;
  int n_rows;
  const KeyRange* reach;  // each row's range, whose ends never decrease from row to row
  int reach_stride;       // 0 if the rows are heads of one token, and otherwise 1
  bool accumulate;
  Distances distances;
  // If they are not null, a score becomes score * scale + bias. Their columns start at the first
  // position that the row sees.
  const float *scale, *bias;
  std::ptrdiff_t table_stride;  // from row to row
};

// target = function(source, operand). An operand's stride is 0 if it is a constant.
struct Application {
  Function function;
  Rows source, target;
  const float* operand;
  std::ptrdiff_t operand_stride;
  bool broadcast;  // the operand has one value for a whole row
};

// How much of the target's old value a gate keeps: none, 1 - sigmoid(gate) of it, or all.
enum class Keep { kNone, kRest, kAll };

// target = sigmoid(gate) * source + what `keep` keeps. With `tanh`, the source goes through a tanh.
struct Gating {
  Rows gate, source, target;
  bool tanh;
  Keep keep;
};

inline constexpr std::size_t score_scratch_size(int capacity) {
  return std::size_t{2} * kTileRows * (capacity + 2 * kMaxLanes);
}

// The cached tokens that a query sees, as rows of the keys and the values.
struct Path {
  const int* nodes;
  int length;  // at least 1
};

// Heads are stored in groups of four, two or one, whichever is the largest that divides their
// number. Within a group, the heads' columns are interleaved.
struct PathQueries {
  Rows keys, values;
  Rows source, target;
  const Path* paths;  // by row
  int n_rows;
  int n_heads, head_size;
  bool accumulate;
};

// The number of floats of scratch memory that attend_paths needs for each row.
inline constexpr std::ptrdiff_t path_scores_size(std::ptrdiff_t longest) {
  return ((longest / kMaxLanes + 1) * 4 + 1) * kMaxLanes;
}

// Products with weights in kInt16 or kInt8. quantise-inl.h says why their sums cannot overflow.
struct IntegerKernels {
  // `matrix` is [outputs][inputs].
  void (*pack)(const PackedWeights&, const float* matrix, float* panels);
  void (*quantise)(const PackedWeights&, Rows source, int n_rows, QuantisedRows target);
  // Reads the quantised rows in place of the product's source.
  void (*linear)(const PackedWeights&, QuantisedRows, const Product&, int first_panel,
                 int end_panel);
};

struct TrainingKernels;

struct Kernels {
  const char* name;
  int lanes;
  int dense_panel_width, sparse_panel_width;

  void (*linear)(const PackedWeights&, const Product&, int first_panel, int end_panel);
  // `gain` and `bias` are both null or both set.
  void (*norm)(Rows source, Rows target, int n_rows, int width, float eps, const float* gain,
               const float* bias);
  void (*activate)(Rows target, int n_rows, int width, Activation);
  void (*apply)(const Application&, int n_rows, int width);
  // Each of the `n_groups` targets gets the sum or the maximum of `size` consecutive values.
  void (*reduce)(const float* source, float* target, int n_groups, int size, bool max);
  // target[i] = source[indices[i]], or fill[i] where that is -1.
  void (*gather)(const float* source, float* target, const int* indices, const float* fill,
                 int width);
  // state = source + decay * previous, which is also written to `target`.
  void (*scan)(const float* previous, const float* decay, const float* source, float* state,
               float* target, int width);
  void (*gate)(const Gating&, int n_rows, int width);
  void (*add)(float* target, const float* source, int width);
  void (*gather_patch)(float* patch, const float* origin, const int* runs, int n_runs,
                       int run_length);
  void (*append)(const HeadCache&, Rows keys, Rows values, int n_rows, std::int64_t position);
  void (*attend)(const HeadCache&, const Queries&, float* score_scratch);
  void (*attend_paths)(const PathQueries&, float* score_scratch);
  // Reads nothing past the data. `key` has as many bytes, rounded up to a multiple of 64.
  std::uint64_t (*checksum)(const std::byte* data, std::size_t size, const std::uint32_t* key);
  const IntegerKernels* integer;
  const TrainingKernels* training;
};

// The instruction sets that this processor can run, fastest first.
std::vector<const Kernels*> available_kernels();

}  // namespace fastdt::simd
