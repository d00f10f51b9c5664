#include "engine/program.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <stdexcept>
#include <string>

namespace fastdt {
namespace {

constexpr int kMaxWidth = 1 << 30, kMaxSteps = 1 << 20;

void require(bool condition, const char* what) {
  if (!condition) throw std::invalid_argument(std::string("malformed program: bad ") + what);
}

std::uint32_t to_bfloat16(float value) {  // to nearest, ties to even
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

struct OpChecker {
  const Program& program;
  const Stage& stage;

  void fits(Columns columns) const {
    require(columns.offset >= 0 && columns.width > 0 && columns.width <= stage.width &&
                columns.offset <= stage.width - columns.width,
            "columns");
  }
  void fits(Columns columns, std::int64_t width) const {
    fits(columns);
    require(columns.width == width, "operand width");
  }
  static void apart(Columns a, Columns b) {
    require(a.offset + a.width <= b.offset || b.offset + b.width <= a.offset, "overlap");
  }
  static void apart_or_same(Columns a, Columns b) {
    if (a.offset != b.offset) apart(a, b);
  }
  bool has_every_token() const { return &stage == &program.token || &stage == &program.window; }
  const CacheShape& cache(int index) const {
    require(&stage != &program.encode && index >= 0 && index < std::ssize(program.caches), "cache");
    return program.caches[index];
  }

  void operator()(const Linear& op) const {
    require(!op.groups.empty(), "weight");
    fits(op.source, std::ssize(op.groups) * op.groups[0].inputs);
    fits(op.target, std::ssize(op.groups) * op.groups[0].outputs);
    apart(op.source, op.target);
    require(!op.accumulate || op.activation == simd::Activation::kIdentity, "activation");
  }
  void operator()(const Conv& op) const {
    fits(op.source);
    fits(op.target, std::ssize(op.origins) * op.weights.outputs);
    apart(op.source, op.target);
    require(std::ssize(op.runs) * op.run_length == op.weights.inputs, "patch size");
    const auto origin = std::ranges::minmax(op.origins), run = std::ranges::minmax(op.runs);
    require(origin.min >= 0 && run.min >= 0 &&
                std::int64_t{origin.max} + run.max + op.run_length <= op.source.width,
            "patch");
  }
  void operator()(const Norm& op) const {
    fits(op.source);
    fits(op.target, op.source.width);
    apart_or_same(op.source, op.target);
    require(op.gain.size() == op.bias.size(), "norm");
    if (!op.gain.empty()) fits(op.target, op.gain.size());
  }
  void operator()(const Activate& op) const { fits(op.target); }
  void operator()(const Copy& op) const {
    fits(op.source);
    fits(op.target, op.source.width);
    apart(op.source, op.target);
  }
  void operator()(const AddPosition& op) const {
    require(has_every_token(), "stage for positions");
    require(&stage == &program.window || op.index == AddPosition::Index::kTimestep, "position");
    fits(op.target);
    require(std::ssize(op.table) >= op.target.width, "table");
  }
  void operator()(const Append& op) const {
    // Padding enters after the token stage, so it would be missing from the cache.
    require(has_every_token() && (program.padding.empty() || &stage == &program.window), "append");
    fits(op.keys, std::int64_t{cache(op.cache).n_heads} * cache(op.cache).head_size);
    fits(op.values, op.keys.width);
  }
  void operator()(const Attend& op) const {
    const auto& [n_heads, head_size, reaches] = cache(op.cache);
    require(n_heads == 1 || n_heads == op.n_heads, "head count");
    fits(op.queries, std::int64_t{op.n_heads} * head_size);
    fits(op.target, op.queries.width);
    apart(op.queries, op.target);
    require(reaches.empty() || !op.distances.empty(), "reaches");
    if (op.distances.empty()) return;
    require(n_heads == op.n_heads && std::ssize(op.distances) == n_heads, "distances");
    for (int head = 0; head < n_heads; ++head) {
      require(op.distances[head].count == program.reach(op.cache, head), "distances");
    }
  }
  void operator()(const Gate& op) const {
    for (const Columns columns : {op.gate, op.source, op.target}) fits(columns, op.gate.width);
    for (const Columns columns : {op.gate, op.source}) apart_or_same(columns, op.target);
  }
  void operator()(const Carry& op) const {
    require(&stage == &program.final, "carry");
    fits(op.state);
  }
};

}  // namespace

float* Program::take(std::size_t n_floats, bool read_whole) {
  if (next_block_) {
    require(*next_block_ < blocks_.size() && blocks_[*next_block_].size() == n_floats, "refill");
    return blocks_[(*next_block_)++].data();
  }
  const std::span<float> block = blocks_.emplace_back(arena_.take(n_floats), n_floats);
  if (read_whole) weight_bytes_ += weights_.emplace_back(block).size_bytes();
  return block.data();
}

std::span<const float> Program::keep(std::span<const float> values) {
  if (values.empty()) return {};
  float* copy = take(values.size(), /*read_whole=*/false);
  std::ranges::copy(values, copy);
  return {copy, values.size()};
}

simd::PackedWeights Program::pack(std::span<const float> weight, std::span<const float> bias,
                                  simd::Packing packing) {
  require(!bias.empty() && !weight.empty() && weight.size() % bias.size() == 0, "weight shape");
  const int outputs = bias.size(), inputs = weight.size() / outputs;
  // Too few columns to keep the arithmetic busy on one row at a time.
  if (packing == simd::Packing::kSparseInput && outputs < kernels.sparse_panel_width * 3 / 4) {
    packing = simd::Packing::kDense;
  }
  const int panel_width = packing == simd::Packing::kSparseInput ? kernels.sparse_panel_width
                                                                 : kernels.dense_panel_width;
  simd::PackedWeights packed{nullptr, keep(bias).data(), inputs, outputs, panel_width, packing};
  const auto padded = [&](int n) {
    return (n + kernels.lanes - 1) / kernels.lanes * kernels.lanes;
  };
  const std::size_t depth = packed.depth(), size = depth * padded(outputs);
  float* panels = take(size, /*read_whole=*/true);

  for (int column = 0; column < outputs; column += panel_width) {
    const int width = std::min(panel_width, outputs - column);
    float* row = panels + column * depth;
    for (std::size_t k = 0; k < depth; ++k, row += padded(width)) {
      for (int j = 0; j < width; ++j) {
        const auto source = weight.subspan(static_cast<std::size_t>(column + j) * inputs, inputs);
        if (packing != simd::Packing::kBfloat16) {
          row[j] = source[k];
          continue;
        }
        const std::uint32_t odd = 2 * k + 1 < source.size() ? to_bfloat16(source[2 * k + 1]) : 0;
        const std::uint32_t pair = to_bfloat16(source[2 * k]) | odd << 16;
        std::memcpy(row + j, &pair, sizeof pair);
      }
    }
  }
  packed.panels = panels;
  return packed;
}

simd::Distances Program::pack_distances(std::span<const float> keys, std::span<const float> bias) {
  const std::size_t count = bias.size(), lanes = kernels.lanes;
  require(count > 0 && keys.size() % count == 0, "distances");
  float* reversed = take(count, /*read_whole=*/true);
  std::ranges::reverse_copy(bias, reversed);
  const std::size_t size = keys.size() / count;
  float* blocks = size ? take((count + lanes - 1) / lanes * lanes * size, true) : nullptr;
  for (std::size_t entry = 0; entry < count; ++entry) {
    const auto key = keys.subspan((count - 1 - entry) * size, size);
    const std::size_t lane = entry % lanes;
    for (std::size_t i = 0; i < size; ++i)
      blocks[(entry - lane) * size + i * lanes + lane] = key[i];
  }
  return {blocks, reversed, static_cast<int>(count)};
}

void Program::check() const {
  require(tokens.size() >= 1u + action_token && tokens.size() <= 2u + action_token, "token count");
  require(context >= 1 && context <= window_steps && window_steps <= kMaxSteps, "context");
  for (const auto& [n_heads, head_size, reaches] : caches) {
    require(reaches.empty() || (sliding && std::ssize(reaches) == n_heads), "reaches");
    for (const int n : reaches) require(n >= 1 && n <= window_steps * tokens_per_step(), "reach");
    require(n_heads > 0 && head_size > 0 && n_heads <= kMaxWidth / head_size, "cache shape");
  }
  for (const Stage* stage : {&encode, &token, &window, &final}) {
    require(stage->width > 0 && stage->width <= kMaxWidth, "stage width");
    for (const Op& op : stage->ops) std::visit(OpChecker{*this, *stage}, op);
  }
  const OpChecker in_encode{*this, encode}, in_token{*this, token}, in_final{*this, final};
  in_encode.fits({0, n_inputs});
  for (const Columns columns : tokens) {
    in_encode.fits(columns);
    in_token.fits({0, columns.width});
  }
  require(window.width == token.width && n_kept >= 0 && n_kept <= token.width, "kept columns");
  require(!sliding || window.ops.empty(), "window stage");
  require(padding.size() == tokens.size() * n_kept || (padding.empty() && window_steps == context),
          "padding");
  in_token.fits({0, n_carried});
  in_final.fits({0, n_carried});
  in_final.fits(outputs);
}

}  // namespace fastdt
