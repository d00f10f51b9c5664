// Attention along paths through a tree of cached tokens.
//
// The outer loop is over a few keys at a time and the inner loop is over rows, so the ancestors
// that rows share are read into the L1 cache once. Each vector holds several heads, and a lane
// always belongs to the same head, so few sums have to cross lanes.

constexpr int kMixedKeys = 16;
constexpr int kMixedVectors = 8;
constexpr int kRowsAhead = 2;

// `a` and `b` hold partial sums, in `kSpan` lanes for each key. Adds the two halves of each key's
// lanes, so that the keys of both fit in one vector.
template <int kSpan, int... kLane>
FASTDT_INLINE Vec fold_pair(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
  constexpr int kHalf = kSpan / 2;
  return shuffle<(kLane / kHalf * kSpan + kLane % kHalf)...>(a, b) +
         shuffle<(kLane / kHalf * kSpan + kLane % kHalf + kHalf)...>(a, b);
}

// Sums each key's lanes by head, and stores [key][head].
template <int kHeads, int kSpan = kLanes, int kKeys>
FASTDT_INLINE void store_by_head(float* scores, Vec (&sums)[kKeys]) {
  constexpr int kVectors = kKeys * kSpan / kLanes;
  if constexpr (kSpan == kHeads) {
    FASTDT_UNROLL for (int v = 0; v < kVectors; ++v) store(scores + v * kLanes, sums[v]);
  } else {
    FASTDT_UNROLL for (int v = 0; v < kVectors / 2; ++v) {
      sums[v] = fold_pair<kSpan>(sums[2 * v], sums[2 * v + 1], EachLane{});
    }
    store_by_head<kHeads, kSpan / 2>(scores, sums);
  }
}

template <int kHeads, int... kLane>
FASTDT_INLINE Vec repeat(const float* from, std::integer_sequence<int, kLane...>) {
  if constexpr (kHeads == 1) return splat(*from);
#if FASTDT_LANES == 16
  if constexpr (kHeads == 4) return _mm512_maskz_broadcast_f32x4(0xffff, _mm_loadu_ps(from));
#elif FASTDT_LANES == 8
  if constexpr (kHeads == 4) return _mm256_broadcast_ps(reinterpret_cast<const __m128*>(from));
#endif
  return shuffle<(kLane % kHeads)...>(load(from), Vec{});
}

// Prefetches the `count` nodes from `first` on that a later row will read, unless the row before it
// reads the same ones. With many beams the nodes outgrow every cache, and they are too scattered
// for the hardware prefetcher.
FASTDT_INLINE void prefetch_nodes(const PathQueries& queries, Rows cache, int width, int row,
                                  int first, int count) {
  row += kRowsAhead;
  if (row >= queries.n_rows) row %= queries.n_rows, first += count;
  const auto [nodes, length] = queries.paths[row];
  const int end = std::min(first + count, length);
  if (row > 0) {
    const Path& before = queries.paths[row - 1];
    if (before.length >= end && before.nodes[end - 1] == nodes[end - 1]) return;
  }
  for (int k = first; k < end; ++k) {
    for (int i = 0; i < width; i += kLineFloats) prefetch<false>(cache[nodes[k]] + i);
  }
}

// Past a path's end its last key is scored again, which leaves the maximum as it is.
template <int kHeads>
FASTDT_INLINE void score_paths(const PathQueries& queries, int column, int longest, Rows scores) {
  constexpr int kKeys = std::max(8, kLanes / kHeads);
  const int width = kHeads * queries.head_size;
  for (int first = 0; first < longest; first += kKeys) {
    for (int row = 0; row < queries.n_rows; ++row) {
      const auto [nodes, length] = queries.paths[row];
      if (first >= length) continue;
      prefetch_nodes(queries, queries.keys.from(0, column), width, row, first, kKeys);
      const float *query = queries.source[row] + column, *keys[kKeys];
      FASTDT_UNROLL for (int k = 0; k < kKeys; ++k) {
        keys[k] = queries.keys[nodes[std::min(first + k, length - 1)]] + column;
      }
      Vec sums[kKeys] = {};
      for (int i = 0; i < width; i += kLanes) {
        const Vec part = load_first(query + i, width - i);
        FASTDT_UNROLL for (int k = 0; k < kKeys; ++k) sums[k] += part * load(keys[k] + i);
      }
      store_by_head<kHeads>(scores[row] + first * kHeads, sums);
    }
  }
}

template <int kHeads>
FASTDT_INLINE void softmax_by_head(float* scores, int size) {
  Vec peak = splat(-kInfinity), total{};
  for (int i = 0; i < size; i += kLanes) peak = max(peak, load(scores + i));
  peak = across_lanes<true, kHeads>(peak);
  for (int i = 0; i < size; i += kLanes) {
    const Vec weight = keep_first(exp_of_negative(load(scores + i) - peak), size - i);
    store(scores + i, weight);
    total += weight;
  }
  const Vec share = 1 / across_lanes<false, kHeads>(total);
  for (int i = 0; i < size; i += kLanes) store(scores + i, load(scores + i) * share);
}

template <int kHeads, int kVectors>
void mix_paths(const PathQueries& queries, int column, int width, int longest, Rows weights) {
  const Rows values = queries.values.from(0, column);
  for (int first = 0; first < longest; first += kMixedKeys) {
    for (int row = 0; row < queries.n_rows; ++row) {
      const auto [nodes, length] = queries.paths[row];
      if (first >= length) continue;
      prefetch_nodes(queries, values, width, row, first, kMixedKeys);
      const Tile tile{.c = queries.target.from(row, column),
                      .width = width,
                      .accumulate = queries.accumulate || first > 0};
      Vec sums[1][kVectors];
      start_sums(sums, tile);
      for (int k = first; k < std::min(first + kMixedKeys, length); ++k) {
        const Vec weight = repeat<kHeads>(weights[row] + k * kHeads, EachLane{});
        const float* value = values[nodes[k]];
        FASTDT_UNROLL for (int v = 0; v < kVectors; ++v) {
          sums[0][v] += weight * load(value + v * kLanes);
        }
      }
      store_sums(sums, tile);
    }
  }
}

template <int kHeads, int... kIndex>
void attend_paths_by(const PathQueries& queries, float* scratch,
                     std::integer_sequence<int, kIndex...>) {
  static constexpr void (*kMixBySize[])(const PathQueries&, int, int, int,
                                        Rows) = {mix_paths<kHeads, kIndex + 1>...};
  int longest = 0;
  for (int row = 0; row < queries.n_rows; ++row) {
    longest = std::max(longest, queries.paths[row].length);
  }
  const Rows scores{scratch, path_scores_size(longest)};
  const int width = kHeads * queries.head_size;
  for (int column = 0; column < queries.n_heads * queries.head_size; column += width) {
    score_paths<kHeads>(queries, column, longest, scores);
    for (int row = 0; row < queries.n_rows; ++row) {
      softmax_by_head<kHeads>(scores[row], queries.paths[row].length * kHeads);
    }
    for (int done = 0; done < width; done += kMixedVectors * kLanes) {
      const int part = std::min(kMixedVectors * kLanes, width - done);
      kMixBySize[(part - 1) / kLanes](queries, column + done, part, longest, scores);
    }
  }
}

void attend_paths(const PathQueries& queries, float* scratch) {
  constexpr std::make_integer_sequence<int, kMixedVectors> kSizes;
  if (queries.n_heads % 4 == 0) return attend_paths_by<4>(queries, scratch, kSizes);
  if (queries.n_heads % 2 == 0) return attend_paths_by<2>(queries, scratch, kSizes);
  attend_paths_by<1>(queries, scratch, kSizes);
}
