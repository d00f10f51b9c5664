// Rounds activations and weights to integers, with a scale for each block of kQuantisedInputs.
//
// int16: a block's Euclidean norm is at most 46,306, so by the Cauchy-Schwarz inequality its dot
// product with another is under 2^31. So is every partial sum.
//
// int8: activations run from 0 to 255 around a zero point, and weights from -127 to 127, so a
// block's dot product is under 2^23.

// Rounding adds at most sqrt(kQuantisedInputs) / 2 to this norm.
constexpr float kInt16Norm = 46'300;
constexpr float kInt16Peak = 32'767;
constexpr float kInt16SafePeak = 4'092;  // kInt16Norm / sqrt(kQuantisedInputs)
// A block's range counts as at least this, so that its reciprocal is finite.
constexpr float kSmallestRange = 1e-30f;
constexpr int kBlockVectors = kQuantisedInputs / kLanes;

// Bit i is set if lane i is not zero.
FASTDT_INLINE std::uint64_t nonzero_words(Words words) { return nonzero_lanes((Vec)(words != 0)); }

// Keeps the lower half of every element of twice the size of a `Narrow`'s, from `a` and then `b`.
template <typename Narrow, int... kLane>
FASTDT_INLINE Words narrow(Words a, Words b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return (Words)__builtin_shufflevector((Narrow)a, (Narrow)b, 2 * kLane...);
#else
  return (Words)__builtin_shuffle((Narrow)a, (Narrow)b, Narrow{2 * kLane...});
#endif
}

// Two vectors of values. `shift` includes kRounder, which leaves the result in a float's low bits.
FASTDT_INLINE Words round_to_halves(const float* values, float scale, float shift) {
  return narrow<Halves>((Words)multiply_add(load(values), splat(scale), splat(shift)),
                        (Words)multiply_add(load(values + kLanes), splat(scale), splat(shift)),
                        std::make_integer_sequence<int, 2 * kLanes>{});
}

// Writes round(values * scale) + zero_point into the block's words, and marks those that are not 0.
template <Packing kPacking>
FASTDT_INLINE void round_block(const float* values, float scale, float zero_point,
                               QuantisedBlock& block) {
  const float shift = kRounder + zero_point;
  std::uint64_t nonzero = 0;
  constexpr int kWords = kQuantisedInputs / inputs_per_word(kPacking);
  FASTDT_UNROLL for (int i = 0; i < kWords; i += kLanes) {
    const float* from = values + i * inputs_per_word(kPacking);
    Words words = round_to_halves(from, scale, shift);
    if constexpr (kPacking == Packing::kInt8) {
      words = narrow<Bytes>(words, round_to_halves(from + 2 * kLanes, scale, shift),
                            std::make_integer_sequence<int, 4 * kLanes>{});
    }
    store(reinterpret_cast<float*>(block.words + i), (Vec)words);
    nonzero |= nonzero_words(words) << i;
  }
  block.nonzero = nonzero;
}

// How a block is rounded. `step` is not finite if one of the values is not.
struct Scaling {
  float scale, step, zero_point = 0;
};

// `levels` steps span `range`. `poison` is NaN if a value is not finite, and otherwise 0.
FASTDT_INLINE Scaling scaling_of(float range, float levels, float poison) {
  const float step = std::max(range, kSmallestRange) / levels;
  // The step of a block of zeros is 0, since a tiny one would make denormals, which are slow.
  return {1 / step, (range > 0 ? step : 0) + poison};
}

FASTDT_INLINE Scaling int16_scaling(const float* values) {
  Vec peaks[2] = {}, squares[2] = {};
  FASTDT_UNROLL for (int v = 0; v < kBlockVectors; ++v) {
    const Vec x = load(values + v * kLanes);
    peaks[v % 2] = max(peaks[v % 2], magnitude(x));
    squares[v % 2] += x * x;
  }
  const float peak = max_of_lanes(max(peaks[0], peaks[1]))[0];
  const float total = sum_of_lanes(squares[0] + squares[1])[0];
  // Outside this range the squares may overflow or vanish, so the peak alone must bound the norm.
  if (!(total > 1e-30f && total < 1e38f)) {
    return scaling_of(peak, kInt16SafePeak, total == total ? 0 * peak : total);
  }
  const float step = std::max(peak * (1 / kInt16Peak), __builtin_sqrtf(total) * (1 / kInt16Norm));
  return {1 / step, step};
}

FASTDT_INLINE Scaling int8_scaling(const float* values) {
  Vec lows[2] = {}, highs[2] = {}, poison[2] = {};
  FASTDT_UNROLL for (int v = 0; v < kBlockVectors; ++v) {
    const Vec x = load(values + v * kLanes);
    lows[v % 2] = min(lows[v % 2], x);
    highs[v % 2] = max(highs[v % 2], x);
    poison[v % 2] += 0 * x;
  }
  const float below = max_of_lanes(-min(lows[0], lows[1]))[0];
  const float above = max_of_lanes(max(highs[0], highs[1]))[0];
  // The range is halved so that it cannot overflow. The zero point is rounded, so with 254.8
  // steps every value lies between -0.4 and 255.4.
  Scaling scaling =
      scaling_of(below / 2 + above / 2, 127.4f, sum_of_lanes(poison[0] + poison[1])[0]);
  scaling.zero_point = (below * scaling.scale + 0.1f + kRounder) - kRounder;
  return scaling;
}

// Two neighbours add up to at most 128 in size. Their products with activations of up to 255 then
// add up to at most 32,640, which fits in 16 bits.
FASTDT_INLINE Scaling int8_weight_scaling(const float* values) {
  Vec peak{}, poison{};
  for (int v = 0; v < kBlockVectors; ++v) {
    const Vec half = load(values + v * kLanes) / 2;
    peak = max(peak, max(magnitude(half), magnitude(half + swap_lanes<1>(half, EachLane{}))));
    poison += 0 * half;
  }
  return scaling_of(max_of_lanes(peak)[0], 63.5f, sum_of_lanes(poison)[0]);
}

// Sums the first `count` bytes, with the bits of `flip` toggled in each.
FASTDT_INLINE int sum_of_bytes(const QuantisedBlock& block, int count, std::uint8_t flip = 0) {
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(block.words);
  int sum = 0;
  for (int i = 0; i < count; ++i) sum += std::uint8_t(bytes[i] ^ flip);
  return sum;
}

// A block's values, followed by zeros if there are too few. It reads nothing past them.
FASTDT_INLINE const float* whole_block(const float* values, int count,
                                       float (&spare)[kQuantisedInputs]) {
  if (count >= kQuantisedInputs) return values;
  std::memset(spare, 0, sizeof spare);
  return static_cast<const float*>(std::memcpy(spare, values, count * sizeof(float)));
}

template <Packing kPacking>
void quantise_as(const PackedWeights& weights, Rows source, int n_rows, QuantisedRows target) {
  // Finding a scale is a long chain of dependent instructions, so several are found before any is
  // used.
  constexpr int kBatch = 8;
  alignas(64) float spare[kBatch][kQuantisedInputs];
  for (int first = 0; first < n_rows; first += kBatch) {
    const int count = std::min(kBatch, n_rows - first);
    for (int index = 0; index < weights.n_blocks(); ++index) {
      const int start = index * kQuantisedInputs;
      const float* values[kBatch];
      Scaling scalings[kBatch];
      for (int r = 0; r < count; ++r) {
        values[r] = whole_block(source[first + r] + start, weights.inputs - start, spare[r]);
        scalings[r] =
            kPacking == Packing::kInt16 ? int16_scaling(values[r]) : int8_scaling(values[r]);
      }
      for (int r = 0; r < count; ++r) {
        QuantisedBlock& block = target[first + r][index];
        round_block<kPacking>(values[r], scalings[r].scale, scalings[r].zero_point, block);
        block.step = scalings[r].step;
        block.zero_point = scalings[r].zero_point;
        if constexpr (kPacking == Packing::kInt8 && kWeightOffset) {
          block.excess = kWeightOffset * sum_of_bytes(block, 4 * weights.block_words(index));
        }
      }
    }
  }
}

void quantise(const PackedWeights& weights, Rows source, int n_rows, QuantisedRows target) {
  (weights.packing == Packing::kInt16
       ? quantise_as<Packing::kInt16>
       : quantise_as<Packing::kInt8>)(weights, source, n_rows, target);
}

// Writes one output's weights of one block down a column of a panel, under the block's header.
void pack_block(const PackedWeights& weights, int index, const float* values, Rows column) {
  const int n_words = weights.block_words(index);
  const bool int16 = weights.packing == Packing::kInt16;
  const Scaling scaling = int16 ? int16_scaling(values) : int8_weight_scaling(values);
  QuantisedBlock block;
  *column[0] = scaling.step;
  if (int16) {
    round_block<Packing::kInt16>(values, scaling.scale, 0, block);
  } else {
    round_block<Packing::kInt8>(values, scaling.scale, 0, block);
    // Toggling a signed byte's top bit adds 128 to it.
    *column[1] = sum_of_bytes(block, kQuantisedInputs, 128) - 128 * kQuantisedInputs;
  }
  for (int k = 0; k < n_words; ++k) {
    const std::uint32_t word = block.words[k] ^ (int16 ? 0 : kWeightOffset * 0x01010101u);
    std::memcpy(column[header_rows(weights.packing) + k], &word, sizeof word);
  }
}

void pack_integers(const PackedWeights& weights, const float* matrix, float* panels) {
  alignas(64) float spare[kQuantisedInputs];
  for (std::ptrdiff_t first = 0; first < weights.outputs; first += weights.panel_width) {
    const int width = std::min<int>(weights.panel_width, weights.outputs - first);
    Rows block{panels + first * weights.depth(), padded(width, kLanes)};
    for (int index = 0; index < weights.n_blocks(); ++index) {
      const int start = index * kQuantisedInputs;
      for (int j = 0; j < width; ++j) {
        const float* values = matrix + (first + j) * weights.inputs + start;
        pack_block(weights, index, whole_block(values, weights.inputs - start, spare),
                   block.from(0, j));
      }
      block = block.from(header_rows(weights.packing) + weights.block_words(index));
    }
  }
}
