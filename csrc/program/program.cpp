#include "program/program.h"

#include <algorithm>
#include <bit>
#include <climits>
#include <cmath>
#include <cstring>
#include <utility>

#include "program/require.h"

namespace fastdt {
namespace {

// With a smaller matrix, quantising the activations takes longer than integers save.
constexpr int kFewestIntegerInputs = 48, kFewestIntegerOutputs = 32;

std::uint32_t to_bfloat16(float value) {  // to nearest, ties to even
  // Rounding would turn some NaNs into zero.
  if (std::isnan(value)) return 0x7fc0;
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace

float* Program::take(std::size_t n_floats, bool read_whole, int weights_per_word) {
  if (next_allocation_) {
    require_valid(*next_allocation_ < allocations_.size() &&
                      allocations_[*next_allocation_].size() == n_floats,
                  "refill");
    return allocations_[(*next_allocation_)++].data();
  }
  const std::span<float> block = allocations_.emplace_back(arena_.take(n_floats), n_floats);
  if (read_whole) weight_bytes_ += weights_per_word * weights_.emplace_back(block).size_bytes();
  return block.data();
}

std::span<const float> Program::keep(std::span<const float> values) {
  if (values.empty()) return {};
  float* copy = take(values.size(), /*read_whole=*/false);
  std::ranges::copy(values, copy);
  return {copy, values.size()};
}

simd::Packing Program::packing(ProductHints hints, int inputs, int outputs) const {
  using enum simd::Packing;
  if (hints.full_precision || precision == Precision::kFloat32) return kDense;
  if (precision == Precision::kBfloat16) return kBfloat16;
  if (inputs < kFewestIntegerInputs || outputs < kFewestIntegerOutputs) return kDense;
  return precision == Precision::kInt16 ? kInt16 : kInt8;
}

simd::PackedWeights Program::pack(std::span<const float> weight, std::span<const float> bias,
                                  ProductHints hints) {
  require_valid(!bias.empty() && !weight.empty() && weight.size() % bias.size() == 0,
                "weight shape");
  const int outputs = bias.size(), inputs = weight.size() / outputs;
  simd::Packing packing = this->packing(hints, inputs, outputs);
  // The sparse kernels take one row at a time, so with few outputs the dense ones are faster.
  const bool sparse = hints.sparse_input && packing != simd::Packing::kBfloat16 &&
                      outputs >= kernels.sparse_panel_width * 3 / 4;
  if (sparse && packing == simd::Packing::kDense) packing = simd::Packing::kSparseInput;
  const int panel_width = sparse ? kernels.sparse_panel_width : kernels.dense_panel_width;
  simd::PackedWeights packed{nullptr, keep(bias).data(), inputs, outputs, panel_width, packing};
  const std::size_t depth = packed.depth(), size = depth * simd::padded(outputs, kernels.lanes);
  float* panels = take(size, /*read_whole=*/true, simd::inputs_per_word(packing));
  packed.panels = panels;
  if (simd::is_integer(packing)) {
    kernels.integer->pack(packed, weight.data(), panels);
    return packed;
  }

  for (int column = 0; column < outputs; column += panel_width) {
    const int width = std::min(panel_width, outputs - column);
    float* row = panels + column * depth;
    for (std::size_t k = 0; k < depth; ++k, row += simd::padded(width, kernels.lanes)) {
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
  return packed;
}

simd::Distances Program::pack_distances(std::span<const float> keys, std::span<const float> bias) {
  const std::size_t count = bias.size(), lanes = kernels.lanes;
  require_valid(count > 0 && keys.size() % count == 0, "distances");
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

void Program::finish() {
  check();
  for (Stage* stage : {&encode, &token, &window, &final}) {
    for (Op& any : stage->ops) {
      const auto note = [&](auto& op) {
        if constexpr (requires { op.index; }) indices_read_ |= 1 << int(op.index);
        if constexpr (requires { op.slot_bias; }) find_groups(op.slot_bias);
        if constexpr (requires { op.history; }) {
          require_valid(op.target.width < INT_MAX / 2 - n_history_, "history");
          op.history = std::exchange(n_history_, n_history_ + op.target.width);
        }
      };
      std::visit(note, any);
    }
  }
  for (int slot = 0; slot < std::ssize(continues_group_); slot = group_end(slot)) {
    require_valid(group_end(slot) - slot <= kPassRows, "group of tokens that see each other");
  }
}

void Program::find_groups(std::span<const float> slot_bias) {
  const std::size_t n = n_slots();
  for (std::size_t row = 0; row < slot_bias.size() / n; ++row) {
    std::size_t last_seen = n - 1;
    while (last_seen > row % n && std::isinf(slot_bias[row * n + last_seen])) --last_seen;
    if (last_seen > row % n) continues_group_.resize(n);
    for (std::size_t slot = row % n + 1; slot <= last_seen; ++slot) continues_group_[slot] = true;
  }
}

int Program::group_start(int slot) const {
  while (slot < std::ssize(continues_group_) && continues_group_[slot]) --slot;
  return slot;
}

int Program::group_end(int slot) const {
  do ++slot;
  while (slot < std::ssize(continues_group_) && continues_group_[slot]);
  return slot;
}

}  // namespace fastdt
