// The ops of fastdt/compiler/ops.py, which documents them, with weights packed for the kernels.
#pragma once

#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "program/arena.h"
#include "simd/kernels.h"

namespace fastdt {

struct Columns {
  int offset, width;
};

struct Linear {
  Columns source, target;
  std::vector<simd::PackedWeights> groups;
  simd::Activation activation;
  bool accumulate;
};

struct Conv {
  Columns source, target;
  simd::PackedWeights weights;
  simd::Activation activation;
  std::vector<int> origins, runs;
  int run_length;
};

struct Norm {
  Columns source, target;
  double eps;
  std::span<const float> gain, bias;
};

struct Activate {
  Columns target;
  simd::Activation activation;
};

struct Copy {
  Columns source, target;
  bool accumulate;
};

enum class PositionIndex { kTimestep, kNewestTimestep, kSlotFromStart, kSlotFromEnd };

struct AddPosition {
  Columns target;
  std::span<const float> table;
  PositionIndex index;
};

struct Append {
  Columns keys, values;
  int cache;
};

struct Attend {
  Columns queries, target;
  int cache, n_heads;
  bool accumulate;
  std::vector<simd::Distances> distances;        // for each head, or empty
  std::span<const float> slot_bias, slot_scale;  // [1 or n_heads][slots][slots], or empty
};

struct Gate {
  Columns gate, source, target;
  bool tanh;
  simd::Keep keep;
};

struct Carry {
  Columns state;
  bool store;
};

struct Elementwise {
  struct Step {
    simd::Function function;
    std::optional<Columns> operand;
    std::span<const float> constant;
  };
  Columns source, target;
  std::vector<Step> steps;
};

struct Reduce {
  Columns source, target;
  bool max;
};

struct Gather {
  Columns source, target;
  std::vector<int> indices;
  std::span<const float> fill;
};

struct Lookup {
  Columns source, target;
  std::span<const float> table;
};

struct Position {
  Columns target;
  PositionIndex index;
};

// These two store values for each token. `history` is their column in KvCache::history().
struct Delay {
  Columns source, target;
  int distance, history = 0;
};

struct Scan {
  Columns decay, source, target;
  int history = 0;
};

using Op = std::variant<Linear, Conv, Norm, Activate, Copy, AddPosition, Append, Attend, Gate,
                        Carry, Elementwise, Reduce, Gather, Lookup, Position, Delay, Scan>;

// A pass is one run of a stage over a matrix of tokens. This many rows repay the cost of reading
// the weights, and still fit the core's caches.
inline constexpr int kPassRows = 192;

struct CacheShape {
  int n_heads, head_size;
  std::vector<int> reaches;  // for each head, or empty

  bool operator==(const CacheShape&) const = default;
};

struct Stage {
  std::vector<Op> ops;
  int width;
};

// The numbers that a program's matrix products work in.
enum class Precision { kFloat32, kBfloat16, kInt16, kInt8 };

// What the compiler says of a product. fastdt.compiler.ops.Linear documents the fields.
struct ProductHints {
  bool sparse_input = false, full_precision = false;
};

class Program {
 public:
  Program(const simd::Kernels& kernels, std::size_t expected_bytes,
          Precision precision = Precision::kFloat32)
      : kernels(kernels), precision(precision), arena_(expected_bytes) {}

  // These copy into the program's own memory. Call them in the order in which the ops run: the
  // kernels prefetch whatever follows the matrix that they are reading.
  std::span<const float> keep(std::span<const float> values);
  simd::PackedWeights pack(std::span<const float> weight,  // [outputs][inputs]
                           std::span<const float> bias, ProductHints hints);
  // One head's tables, from distance 0 on.
  simd::Distances pack_distances(std::span<const float> keys,  // [distances][size], or empty
                                 std::span<const float> bias);
  // From now on the copies overwrite those made so far, in order, and must have their sizes.
  void rewind() { next_allocation_ = 0; }

  // Call it once all the public fields are set. It throws std::invalid_argument if running the
  // program could leave its buffers, and works out what the methods below return.
  void finish();

  int tokens_per_step() const { return tokens.size(); }
  int n_slots() const { return window_steps * tokens_per_step(); }
  // Whether an op of any stage reads this index.
  bool reads(PositionIndex index) const { return indices_read_ >> int(index) & 1; }
  // How many values of each token the Delay and Scan ops keep.
  int n_history() const { return n_history_; }
  // A slot is a token's place in the window. Slots among which attention is not causal form a
  // group, and are computed together. These give a group's first slot, and the slot after its last.
  int group_start(int slot) const;
  int group_end(int slot) const;
  // The most tokens that a head sees.
  int reach(int cache, int head) const {
    const std::vector<int>& reaches = caches[cache].reaches;
    return reaches.empty() ? n_slots() : reaches[head];
  }
  // The weights that every step reads in full, so no tables, in the order of use.
  std::span<const std::span<const float>> weights() const { return weights_; }
  // Their size in float32, which measures the work of a step at any precision.
  std::size_t weight_bytes() const { return weight_bytes_; }

  const simd::Kernels& kernels;
  const Precision precision;
  Stage encode, token, window, final;
  std::vector<Columns> tokens;
  int n_inputs, n_kept, n_carried;
  Columns outputs;
  std::vector<CacheShape> caches;
  int context, window_steps;
  bool sliding, prefix = false;
  int n_action_tokens = 1;
  std::span<const float> padding;

 private:
  // How a product's weights are stored at this program's precision.
  simd::Packing packing(ProductHints hints, int inputs, int outputs) const;
  float* take(std::size_t n_floats, bool read_whole, int weights_per_word = 1);
  void check() const;
  void find_groups(std::span<const float> slot_bias);

  Arena arena_;
  std::vector<std::span<float>> allocations_;
  std::vector<std::span<const float>> weights_;
  std::optional<std::size_t> next_allocation_;  // once rewound
  std::size_t weight_bytes_ = 0;
  int indices_read_ = 0, n_history_ = 0;
  std::vector<bool> continues_group_;  // by slot, or empty if there are no groups
};

}  // namespace fastdt
