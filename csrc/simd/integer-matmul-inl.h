// Matrix products of quantised rows and weights. A block's sums are exact, and every path turns
// them into floats in the same way, so a row's result does not depend on which path takes it.

// One block of a panel, times that block of every row.
struct IntegerBlock {
  QuantisedRows a;
  Rows b;  // the header, and then `depth` rows of words
  int depth;
  Rows c;
  int width;
  Rows addend;  // the bias, with a stride of 0, or c
  float floor;  // 0 for a ReLU
  // The weights that are needed next. Each pair of rows of b prefetches `prefetch_step` floats.
  const float* prefetch_from;
  std::ptrdiff_t prefetch_step;

  FASTDT_INLINE void skip_rows(int count) {
    a = a.from(count);
    c = c.from(count);
    addend = addend.from(count);
  }
};

// The most rows whose sums fit in the registers, beside what the dot product needs.
template <Packing kPacking>
#if defined(__aarch64__)
constexpr int kIntegerRows = kPacking == Packing::kInt8 && kWeightOffset ? kTileRows : 4;
#elif defined(FASTDT_VNNI) || FASTDT_LANES == 16
constexpr int kIntegerRows = kTileRows;
#else
constexpr int kIntegerRows = kTileRows - 1;
#endif

template <Packing kPacking>
FASTDT_INLINE Words first_sums(const QuantisedBlock& a) {
  return kPacking == Packing::kInt8 && kWeightOffset ? Words{} - a.excess : Words{};
}

// Writes one row of c.
template <Packing kPacking, int kVectors>
FASTDT_INLINE void store_integer_sums(const Words (&sums)[kVectors], const IntegerBlock& block,
                                      int row) {
  const float step = block.a[row]->step, zero_point = block.a[row]->zero_point;
  FASTDT_UNROLL for (int v = 0; v < kVectors; ++v) {
    const int column = v * kLanes;
    Vec sum = __builtin_convertvector((Ints)sums[v], Vec);
    // This is exact, since all its terms are whole numbers under 2^24.
    if constexpr (kPacking == Packing::kInt8) sum -= zero_point * load(block.b[1] + column);
    sum = multiply_add(sum, step * load(block.b[0] + column), load(block.addend[row] + column));
    store_first(block.c[row] + column, max(splat(block.floor), sum),
                v + 1 < kVectors ? kLanes : block.width - column);
  }
}

// Multiplies `n_tiles` tiles of kRows rows each.
template <Packing kPacking, int kRows, int kVectors>
void multiply_integer_tiles(const IntegerBlock& given, int n_tiles) {
  IntegerBlock block = given;  // a copy, which the stores cannot alias
  constexpr int kPairLines = (2 * kVectors * kLanes + kLineFloats - 1) / kLineFloats;
  constexpr int kLines = kRows <= kFewRows ? kPairLines : std::min(kPairLines, 2);
  const std::ptrdiff_t step = block.prefetch_step / kLines;
  for (; n_tiles > 0; --n_tiles, block.skip_rows(kRows)) {
    Words sums[kRows][kVectors];
    FASTDT_UNROLL for (int r = 0; r < kRows; ++r) {
      FASTDT_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] =
          first_sums<kPacking>(*block.a[r]);
    }
    Rows b = block.b.from(header_rows(kPacking));
    for (std::ptrdiff_t k = 0; k < block.depth; k += 2, b = b.from(2)) {
      FASTDT_UNROLL for (int line = 0; line < kLines; ++line, block.prefetch_from += step) {
        prefetch<(kRows <= kFewRows)>(block.prefetch_from);
      }
      FASTDT_UNROLL for (int i = 0; i < 2; ++i) {
        Words weights[kVectors];
        FASTDT_UNROLL for (int v = 0; v < kVectors; ++v) weights[v] =
            (Words)load(b[i] + v * kLanes);
        FASTDT_UNROLL for (int r = 0; r < kRows; ++r) {
          const Words a = broadcast(block.a[r]->words[k + i]);
          FASTDT_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] =
              add_dot<kPacking>(sums[r][v], a, weights[v]);
        }
      }
    }
    FASTDT_UNROLL for (int r = 0; r < kRows; ++r) {
      store_integer_sums<kPacking>(sums[r], block, r);
    }
  }
}

// Multiplies one row at a time, and reads only the weights of words that are not zero.
template <Packing kPacking, int kVectors>
void multiply_integer_rows(const IntegerBlock& given, int n_rows) {
  IntegerBlock block = given;
  constexpr int kWidth = kVectors * kLanes;
  // Many rows will need all of the next block between them, so each row prefetches a part of it.
  const int n_lines = n_rows > kTileRows ? block.depth * kWidth / kLineFloats / n_rows + 1 : 0;
  const std::uint64_t used = ~std::uint64_t{0} >> (64 - block.depth);
  const float* words = block.b[header_rows(kPacking)];
  for (int row = 0; row < n_rows; ++row) {
    const QuantisedBlock& a = *block.a[row];
    Words sums[kVectors];
    FASTDT_UNROLL for (int v = 0; v < kVectors; ++v) sums[v] = first_sums<kPacking>(a);
    for (int i = 0; i < n_lines; ++i, block.prefetch_from += kLineFloats) {
      prefetch<false>(block.prefetch_from);
    }
    for (std::uint64_t mask = a.nonzero & used; mask; mask &= mask - 1) {
      const std::ptrdiff_t k = __builtin_ctzll(mask);
      FASTDT_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[v] = add_dot<kPacking>(sums[v], broadcast(a.words[k]),
                                    (Words)load(words + k * kWidth + v * kLanes));
      }
    }
    store_integer_sums<kPacking>(sums, block, row);
  }
}

using IntegerKernel = void (*)(const IntegerBlock&, int);

// Up to kTileVectors vectors of columns.
template <Packing kPacking, int... kIndex>
FASTDT_INLINE void multiply_integer_columns(IntegerBlock block, int n_rows,
                                            std::integer_sequence<int, kIndex...>) {
  static constexpr IntegerKernel kBySize[] = {
      multiply_integer_tiles<kPacking, kIndex / kTileVectors + 1, kIndex % kTileVectors + 1>...};
  constexpr int kRows = kIntegerRows<kPacking>;
  const int size = (block.width - 1) / kLanes, n_whole = n_rows / kRows, rest = n_rows % kRows;
  if (n_whole) kBySize[(kRows - 1) * kTileVectors + size](block, n_whole);
  if (!rest) return;
  block.skip_rows(n_whole * kRows);
  kBySize[(rest - 1) * kTileVectors + size](block, 1);
}

// Whether skipping the words that are zero is faster than reading all the weights in order.
FASTDT_INLINE bool pays_to_skip(const IntegerBlock& block, int n_rows) {
  int n_nonzero = 0;
  for (int row = 0; row < n_rows; ++row) n_nonzero += __builtin_popcountll(block.a[row]->nonzero);
  return 2 * n_nonzero < n_rows * block.depth;
}

template <Packing kPacking, int... kIndex>
FASTDT_INLINE void multiply_integer_block(IntegerBlock block, int n_rows,
                                          std::integer_sequence<int, kIndex...>) {
  static constexpr IntegerKernel kSparse[] = {multiply_integer_rows<kPacking, kIndex + 1>...};
  constexpr int kWidth = kTileVectors * kLanes, kRows = kIntegerRows<kPacking>;
  const int width = block.width;
  if (width > kWidth && pays_to_skip(block, n_rows)) {
    return kSparse[(width - 1) / kLanes](block, n_rows);
  }
  // The whole tiles prefetch the next block between them, so that memory is never idle.
  const int n_tiles = std::max(1, n_rows / kRows);
  block.prefetch_step = (kWidth + n_tiles - 1) / n_tiles * 2;
  for (int column = 0; column < width; column += kWidth) {
    block.width = std::min(kWidth, width - column);
    multiply_integer_columns<kPacking>(block, n_rows,
                                       std::make_integer_sequence<int, kRows * kTileVectors>{});
    block.b = block.b.from(0, kWidth);
    block.c = block.c.from(0, kWidth);
    block.addend = block.addend.from(0, kWidth);
    block.prefetch_from += (header_rows(kPacking) + block.depth) * kWidth;
  }
}

template <Packing kPacking>
void integer_linear_as(const PackedWeights& weights, QuantisedRows source, const Product& product,
                       int first_panel, int end_panel) {
  const bool relu = product.activation == Activation::kRelu;
  const int n_blocks = weights.n_blocks(), depth = weights.depth();
  const int last_words = weights.block_words(n_blocks - 1);
  for (int panel = first_panel; panel < end_panel; ++panel) {
    const std::ptrdiff_t column = std::ptrdiff_t{panel} * weights.panel_width;
    const int width = std::min<int>(weights.panel_width, weights.outputs - column);
    Rows b{const_cast<float*>(weights.panels) + column * depth, padded(width, kLanes)};
    const Rows c = product.target.from(0, column),
               bias{const_cast<float*>(weights.bias) + column, 0};
    if (product.accumulate) apply_as<Function::kAdd>({{}, c, c, bias.data}, product.n_rows, width);
    for (int index = 0; index < n_blocks; ++index) {
      const bool last = index + 1 == n_blocks;
      const int n_words = last ? last_words : kQuantisedInputs / inputs_per_word(kPacking);
      const Rows next = b.from(header_rows(kPacking) + n_words);
      multiply_integer_block<kPacking>(
          {.a = source.from(0, index),
           .b = b,
           .depth = n_words,
           .c = c,
           .width = width,
           .addend = product.accumulate || index > 0 ? c : bias,
           .floor = relu && last ? 0 : -kInfinity,
           .prefetch_from = std::max(next.data, b.data + kStreamAhead)},
          product.n_rows, std::make_integer_sequence<int, kSparseVectors>{});
      b = next;
    }
    if (!relu) activate(c, product.n_rows, width, product.activation);
  }
}

void integer_linear(const PackedWeights& weights, QuantisedRows source, const Product& product,
                    int first_panel, int end_panel) {
  (weights.packing == Packing::kInt16
       ? integer_linear_as<Packing::kInt16>
       : integer_linear_as<Packing::kInt8>)(weights, source, product, first_panel, end_panel);
}
