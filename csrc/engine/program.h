// The ops of fastdt/compiler/ops.py, which documents them, with weights packed for the kernels.
#pragma once

#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "engine/arena.h"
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
  float eps;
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

struct AddPosition {
  enum class Index { kTimestep, kNewestTimestep, kSlotFromStart, kSlotFromEnd };
  Columns target;
  std::span<const float> table;
  Index index;
};

struct Append {
  Columns keys, values;
  int cache;
};

struct Attend {
  Columns queries, target;
  int cache, n_heads;
  bool accumulate;
  std::vector<simd::Distances> distances;  // for each head, or empty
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

using Op =
    std::variant<Linear, Conv, Norm, Activate, Copy, AddPosition, Append, Attend, Gate, Carry>;

struct CacheShape {
  int n_heads, head_size;
  std::vector<int> reaches;  // for each head, or empty

  bool operator==(const CacheShape&) const = default;
};

struct Stage {
  std::vector<Op> ops;
  int width;
};

class Program {
 public:
  Program(const simd::Kernels& kernels, std::size_t expected_bytes)
      : kernels(kernels), arena_(expected_bytes) {}

  // These copy into the program's own memory. Call them in the order in which the ops run: the
  // kernels prefetch whatever follows the matrix that they are reading.
  std::span<const float> keep(std::span<const float> values);
  simd::PackedWeights pack(std::span<const float> weight,  // [outputs][inputs]
                           std::span<const float> bias, simd::Packing packing);
  // One head's tables, from distance 0 on.
  simd::Distances pack_distances(std::span<const float> keys,  // [distances][size], or empty
                                 std::span<const float> bias);
  // From now on the copies overwrite those made so far, in order, and must have their sizes.
  void rewind() { next_block_ = 0; }

  // Throws std::invalid_argument if running the program could leave its buffers.
  void check() const;

  int tokens_per_step() const { return tokens.size(); }
  // The most tokens that a head sees.
  int reach(int cache, int head) const {
    const std::vector<int>& reaches = caches[cache].reaches;
    return reaches.empty() ? window_steps * tokens_per_step() : reaches[head];
  }
  // What every step reads whole, in that order.
  std::span<const std::span<const float>> weights() const { return weights_; }
  std::size_t weight_bytes() const { return weight_bytes_; }

  const simd::Kernels& kernels;
  Stage encode, token, window, final;
  std::vector<Columns> tokens;
  int n_inputs, n_kept, n_carried;
  Columns outputs;
  std::vector<CacheShape> caches;
  int context, window_steps;
  bool sliding, action_token = true;
  std::span<const float> padding;

 private:
  float* take(std::size_t n_floats, bool read_whole);

  Arena arena_;
  std::vector<std::span<float>> blocks_;
  std::vector<std::span<const float>> weights_;
  std::optional<std::size_t> next_block_;  // once rewound
  std::size_t weight_bytes_ = 0;
};

}  // namespace fastdt
