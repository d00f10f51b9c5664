// Matrix products, built from one register tile that attention uses too.

constexpr int kBlockDepth = 128;  // this much of a panel stays in the first-level cache
constexpr int kSparseDepth = 64;  // one input for each bit of a 64-bit mask

#if defined(FASTDT_BFLOAT16_DOT)
constexpr bool kHasBfloat16Dot = true;
#else
constexpr bool kHasBfloat16Dot = false;
#endif

FASTDT_INLINE Vec first_of_pairs(Vec pairs) { return (Vec)((Words)pairs << 16); }
FASTDT_INLINE Vec second_of_pairs(Vec pairs) { return (Vec)((Words)pairs & 0xffff0000u); }

// c = a @ b, plus `bias` if it is set, plus c if `accumulate`.
struct Tile {
  Rows a;
  const float* b;  // vector v of row k is at b + k * b_row + v * b_vector
  std::ptrdiff_t b_row, b_vector;
  int depth;
  Rows c;
  int width;
  const float* bias;
  bool accumulate, relu;
  // The weights that are needed next. Each row of b prefetches `prefetch_step` more floats of them.
  const float* prefetch_from;
  std::ptrdiff_t prefetch_step = kLineFloats;
};

template <int kRows, int kVectors>
FASTDT_INLINE void start_sums(Vec (&sums)[kRows][kVectors], const Tile& tile) {
  FASTDT_UNROLL for (int v = 0; v < kVectors; ++v) {
    const Vec bias = tile.bias ? load(tile.bias + v * kLanes) : Vec{};
    FASTDT_UNROLL for (int r = 0; r < kRows; ++r) sums[r][v] = bias;
  }
  if (!tile.accumulate) return;
  FASTDT_UNROLL for (int r = 0; r < kRows; ++r) {
    FASTDT_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] += load(tile.c[r] + v * kLanes);
  }
}

template <int kRows, int kVectors>
FASTDT_INLINE void store_sums(Vec (&sums)[kRows][kVectors], const Tile& tile) {
  const Vec floor = splat(tile.relu ? 0 : -kInfinity);
  const Rows c = tile.c;
  const int last_width = tile.width - (kVectors - 1) * kLanes;
  FASTDT_UNROLL for (int r = 0; r < kRows; ++r) {
    FASTDT_UNROLL for (int v = 0; v < kVectors; ++v) {
      store_first(c[r] + v * kLanes, max(floor, sums[r][v]),
                  v + 1 < kVectors ? kLanes : last_width);
    }
  }
}

template <int kRows, int kVectors>
FASTDT_INLINE void add_outer_product(Vec (&sums)[kRows][kVectors], Rows a, int k,
                                     const Vec (&b)[kVectors]) {
  FASTDT_UNROLL for (int r = 0; r < kRows; ++r) {
    const Vec factor = splat(a[r][k]);
    FASTDT_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] += factor * b[v];
  }
}

// As above, for two inputs whose weights share each word of b.
template <int kRows, int kVectors>
FASTDT_INLINE void add_bfloat16_pair(Vec (&sums)[kRows][kVectors], Rows a, int k,
                                     const Vec (&b)[kVectors]) {
#if defined(FASTDT_BFLOAT16_DOT)
  FASTDT_UNROLL for (int r = 0; r < kRows; ++r) {
    const auto pair = (__m512bh)_mm512_set1_ps(a[r][k]);
    FASTDT_UNROLL for (int v = 0; v < kVectors; ++v) {
      sums[r][v] = _mm512_dpbf16_ps(sums[r][v], pair, (__m512bh)b[v]);
    }
  }
#else
  Vec widened[kVectors];
  FASTDT_UNROLL for (int v = 0; v < kVectors; ++v) widened[v] = first_of_pairs(b[v]);
  add_outer_product(sums, a, 2 * k, widened);
  FASTDT_UNROLL for (int v = 0; v < kVectors; ++v) widened[v] = second_of_pairs(b[v]);
  add_outer_product(sums, a, 2 * k + 1, widened);
#endif
}

// Copies inputs into the form that add_bfloat16_pair reads, zero-padded to whole pairs.
FASTDT_INLINE void stage_bfloat16_inputs(float* staged, const float* source, int width) {
#if defined(FASTDT_BFLOAT16_DOT)
  for (int i = 0; i < width; i += kLanes) {
    const auto rounded = _mm512_cvtneps_pbh(load_first(source + i, width - i));
    std::memcpy(staged + i / 2, &rounded, sizeof rounded);
  }
#else
  for (int i = 0; i < width; i += kLanes) store(staged + i, load_first(source + i, width - i));
#endif
}

template <bool kBfloat16, int kRows, int kVectors>
void multiply_tile(const Tile& tile) {
  Vec sums[kRows][kVectors];
  start_sums(sums, tile);
  const Rows a = tile.a;
  const float* b = tile.b;
  const float* prefetch_from = tile.prefetch_from;
  // A tile of few rows ignores `prefetch_step`, and prefetches as much as it reads.
  constexpr int kRowLines = (kVectors * kLanes + kLineFloats - 1) / kLineFloats;
  constexpr int kLines = kRows <= kFewRows ? kRowLines : std::min(kRowLines, 2);
  const std::ptrdiff_t step = kRows <= kFewRows ? kLineFloats : tile.prefetch_step / kLines;
  _Pragma("GCC unroll 2") for (int k = 0; k < tile.depth; ++k, b += tile.b_row) {
    Vec row[kVectors];
    FASTDT_UNROLL for (int v = 0; v < kVectors; ++v) row[v] = load(b + v * tile.b_vector);
    FASTDT_UNROLL for (int line = 0; line < kLines; ++line, prefetch_from += step) {
      prefetch<(kRows <= kFewRows)>(prefetch_from);
    }
    if constexpr (kBfloat16) {
      add_bfloat16_pair(sums, a, k, row);
    } else {
      add_outer_product(sums, a, k, row);
    }
  }
  store_sums(sums, tile);
}

template <bool kBfloat16, int... kIndex>
FASTDT_INLINE void multiply(const Tile& tile, int n_rows, std::integer_sequence<int, kIndex...>) {
  static constexpr void (*kBySize[])(const Tile&) = {
      multiply_tile<kBfloat16, kIndex / kTileVectors + 1, kIndex % kTileVectors + 1>...};
  kBySize[(n_rows - 1) * kTileVectors + (tile.width - 1) / kLanes](tile);
}

// Up to kTileRows rows and kTileVectors vectors of columns.
template <bool kBfloat16 = false>
FASTDT_INLINE void multiply(const Tile& tile, int n_rows) {
  multiply<kBfloat16>(tile, n_rows, std::make_integer_sequence<int, kTileRows * kTileVectors>{});
}

FASTDT_INLINE std::uint64_t nonzero_inputs(const float* row, int depth) {
  std::uint64_t mask = 0;
  if (depth == kSparseDepth) {
    FASTDT_UNROLL for (int i = 0; i < kSparseDepth; i += kLanes) {
      mask |= nonzero_lanes(load(row + i)) << i;
    }
    return mask;
  }
  for (int i = 0; i < depth; i += kLanes)
    mask |= nonzero_lanes(load_first(row + i, depth - i)) << i;
  return mask;
}

// Multiplies one row at a time, and reads only the weights of inputs that are not zero.
template <int kVectors>
void multiply_sparse_rows(Tile tile, int n_rows) {
  constexpr int kWidth = kVectors * kLanes;
  // Many rows will need all of the next block between them, so each row prefetches a part of it.
  const int n_lines = n_rows > kTileRows ? kSparseDepth * kWidth / kLineFloats / n_rows + 1 : 0;
  std::uint64_t next = nonzero_inputs(tile.a[0], tile.depth);
  for (int row = 0; row < n_rows; ++row, tile.a = tile.a.from(1), tile.c = tile.c.from(1)) {
    std::uint64_t mask = next;
    // The mask is computed a row early. The end of the loop below is hard to predict, and this lets
    // the processor resolve that branch without waiting.
    if (row + 1 < n_rows) next = nonzero_inputs(tile.a[1], tile.depth);
    Vec sums[1][kVectors];
    start_sums(sums, tile);
    for (int i = 0; i < n_lines; ++i, tile.prefetch_from += kLineFloats)
      prefetch<false>(tile.prefetch_from);
    for (; mask; mask &= mask - 1) {
      const std::ptrdiff_t k = __builtin_ctzll(mask);
      const Vec factor = splat(tile.a[0][k]);
      const float* b = tile.b + k * kWidth;
      FASTDT_UNROLL for (int v = 0; v < kVectors; ++v) sums[0][v] += factor * load(b + v * kLanes);
    }
    store_sums(sums, tile);
  }
}

template <int... kIndex>
FASTDT_INLINE void multiply_sparse(const Tile& block, int n_rows,
                                   std::integer_sequence<int, kIndex...>) {
  static constexpr void (*kBySize[])(Tile, int) = {multiply_sparse_rows<kIndex + 1>...};
  std::uint64_t needed = 0;
  for (int row = 0; n_rows <= kTileRows && row < n_rows; ++row) {
    needed |= nonzero_inputs(block.a[row], block.depth);
  }
  const int size = (block.width - 1) / kLanes;
  if (3 * __builtin_popcountll(needed) < std::min(n_rows, 2) * block.depth) {
    return kBySize[size](block, n_rows);
  }
  // There are few rows, and together they need many of the weights. Reading all the weights in
  // order is then faster than skipping some.
  Tile tile = block;
  if (n_rows <= kWholePanelRows) {
    static constexpr void (*kWholePanel[][kSparseVectors])(const Tile&) = {
        {multiply_tile<false, 1, kIndex + 1>...},
        {multiply_tile<false, std::min(2, kWholePanelRows), kIndex + 1>...},
        {multiply_tile<false, kWholePanelRows, kIndex + 1>...}};
    tile.prefetch_from = block.b + kStreamAhead;
    return kWholePanel[n_rows - 1][size](tile);
  }
  constexpr int kWidth = kTileVectors * kLanes;
  tile.prefetch_step = kWidth;
  for (int column = 0; column < block.width; column += kWidth) {
    tile.b = block.b + column;
    tile.c = block.c.from(0, column);
    tile.width = std::min(kWidth, block.width - column);
    if (block.bias) tile.bias = block.bias + column;
    tile.prefetch_from = block.prefetch_from + column * block.depth;
    multiply(tile, n_rows);
  }
}

// Multiplies all the rows of `block`. Any input after the first `n_inputs` is padding.
template <bool kBfloat16>
FASTDT_INLINE void multiply_block(const Tile& block, int n_rows, int n_inputs) {
  // The rows are split into tiles of nearly equal height. Each tile prefetches a part of the next
  // block, so that memory is never idle.
  const int n_tiles = (n_rows + kTileRows - 1) / kTileRows;
  Tile tile = block;
  tile.prefetch_step = (block.b_row / 2 + n_tiles - 1) / n_tiles * 2;
  if (n_tiles == 1) tile.prefetch_from = block.b + kStreamAhead;
  for (int row = 0, n_left = n_tiles; n_left > 0; --n_left) {
    const int height = (n_rows - row + n_left - 1) / n_left;
    tile.a = block.a.from(row);
    tile.c = block.c.from(row);
    if constexpr (kBfloat16) {
      alignas(64) float staged[kTileRows][2 * kBlockDepth];
      for (int r = 0; r < height; ++r) stage_bfloat16_inputs(staged[r], tile.a[r], n_inputs);
      tile.a = {staged[0], 2 * kBlockDepth};
      multiply<true>(tile, height);
    } else {
      multiply(tile, height);
    }
    row += height;
    tile.prefetch_from += tile.prefetch_step * block.depth;
  }
}

FASTDT_INLINE void multiply_bfloat16(Tile block, int n_rows, int n_inputs) {
  if (kHasBfloat16Dot || n_rows <= kFewRows) return multiply_block<true>(block, n_rows, n_inputs);
  // Widen the weights once for all rows, not in every tile.
  alignas(64) float widened[kBlockDepth * kTileVectors * kLanes];
  for (int k = 0; k < block.depth; ++k) {
    for (int i = 0; i < block.b_row; i += kLanes) {
      const Vec pairs = load(block.b + k * block.b_row + i);
      store(widened + 2 * k * block.b_row + i, first_of_pairs(pairs));
      store(widened + (2 * k + 1) * block.b_row + i, second_of_pairs(pairs));
    }
  }
  block.b = widened;
  block.depth = n_inputs;
  multiply_block<false>(block, n_rows, n_inputs);
}

// A single tile reads each weight only once, so blocks would gain nothing and would interrupt the
// sequential read. A panel takes so little time that one Tile is set up and reused for all.
FASTDT_INLINE void multiply_few_rows(const PackedWeights& weights, const Product& product,
                                     int first_panel, int end_panel) {
  const int first = first_panel * weights.panel_width;
  const int end = std::min(end_panel * weights.panel_width, weights.outputs);
  Tile tile{.a = product.source,
            .b_vector = kLanes,
            .depth = weights.inputs,
            .c = product.target,
            .accumulate = product.accumulate,
            .relu = product.activation == Activation::kRelu};
  for (std::ptrdiff_t column = first; column < end; column += weights.panel_width) {
    tile.width = std::min<int>(weights.panel_width, end - column);
    tile.b = weights.panels + column * tile.depth;
    tile.b_row = tile.prefetch_step = padded(tile.width, kLanes);
    tile.c.data = product.target.data + column;
    tile.bias = weights.bias + column;
    tile.prefetch_from = tile.b + kStreamAhead;
    multiply(tile, product.n_rows);
  }
  if (tile.relu) return;
  activate(product.target.from(0, first), product.n_rows, end - first, product.activation);
}

void linear(const PackedWeights& weights, const Product& product, int first_panel, int end_panel) {
  if (weights.packing == Packing::kDense && product.n_rows <= kTileRows) {
    return multiply_few_rows(weights, product, first_panel, end_panel);
  }
  const int depth = weights.depth();
  const int per_word = inputs_per_word(weights.packing);
  int block_depth = kHasBfloat16Dot ? kBlockDepth : kBlockDepth / per_word;
  if (weights.packing == Packing::kSparseInput) block_depth = kSparseDepth;
  const bool relu = product.activation == Activation::kRelu;
  for (int panel = first_panel; panel < end_panel; ++panel) {
    const std::ptrdiff_t column = std::ptrdiff_t{panel} * weights.panel_width;
    const int width = std::min<int>(weights.panel_width, weights.outputs - column);
    const std::ptrdiff_t padded_width = padded(width, kLanes);
    for (int k = 0; k < depth; k += block_depth) {
      const float* b = weights.panels + column * depth + k * padded_width;
      const Tile block{.a = product.source.from(0, k * per_word),
                       .b = b,
                       .b_row = padded_width,
                       .b_vector = kLanes,
                       .depth = std::min(block_depth, depth - k),
                       .c = product.target.from(0, column),
                       .width = width,
                       .bias = k == 0 ? weights.bias + column : nullptr,
                       .accumulate = product.accumulate || k > 0,
                       .relu = relu && k + block_depth >= depth,
                       .prefetch_from = b + std::min(block_depth, depth - k) * padded_width};
      if (weights.packing == Packing::kSparseInput) {
        multiply_sparse(block, product.n_rows, std::make_integer_sequence<int, kSparseVectors>{});
      } else if (weights.packing == Packing::kBfloat16) {
        multiply_bfloat16(block, product.n_rows, std::min(2 * block.depth, weights.inputs - 2 * k));
      } else {
        multiply_block<false>(block, product.n_rows, block.depth);
      }
    }
    if (!relu) activate(product.target.from(0, column), product.n_rows, width, product.activation);
  }
}
