// Causal attention over a ring of cached keys and values.

// Writes `n_rows` keys into one block of the cache, from lane `first` on.
FASTDT_INLINE void append_keys(float* block, int size, Rows keys, int first, int n_rows) {
  int i = 0;
  if (n_rows > kLanes / 4) {  // for fewer rows, the scalar loop below is faster
    for (; i + kLanes <= size; i += kLanes) {
      Vec square[kLanes];
      FASTDT_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
        square[lane] = load(keys[std::clamp(lane - first, 0, n_rows - 1)] + i);
      }
      transpose(square, EachLane{});
      FASTDT_UNROLL for (int j = 0; j < kLanes; ++j) {
        store_lanes(block + (i + j) * kLanes, square[j], first, n_rows);
      }
    }
  }
  for (int row = 0; row < n_rows; ++row) {
    FASTDT_UNROLL for (int j = i; j < size; ++j) block[j * kLanes + first + row] = keys[row][j];
  }
}

void append(const HeadCache& cache, Rows keys, Rows values, int n_rows, std::int64_t position) {
  const int size = cache.size;
  std::ptrdiff_t slot = position % cache.capacity;
  for (int row = 0; row < n_rows;) {
    const int lane = slot % kLanes, count = std::min(kLanes - lane, n_rows - row);
    append_keys(cache.keys + (slot - lane) * size, size, keys.from(row), lane, count);
    for (int i = 0; i < count; ++i) copy(cache.values + slot++ * size, values[row++], size);
    if (slot == cache.capacity) slot = 0;
  }
}

// Softmax over scores [first, last] of a row; the rest of its `length` becomes zero.
FASTDT_INLINE void softmax(float* scores, int length, int first, int last) {
  Vec peak = splat(-kInfinity);
  for (int i = 0; i < length; i += kLanes) {
    const Words offset = (Words)(lane_index() + (i - first));
    const Vec seen = offset <= unsigned(last - first) ? load(scores + i) : splat(-kInfinity);
    store(scores + i, seen);
    peak = max(peak, seen);
  }
  peak = max_of_lanes(peak);
  Vec total{};
  for (int i = 0; i < length; i += kLanes) {
    const Vec weight = exp_of_negative(load(scores + i) - peak);
    store(scores + i, weight);
    total += weight;
  }
  const Vec share = 1 / sum_of_lanes(total);
  for (int i = 0; i < length; i += kLanes) store(scores + i, load(scores + i) * share);
}

// Scores `n_rows` queries against `length` positions from the start of the vector at `slot`.
FASTDT_INLINE void score(const HeadCache& cache, Rows queries, int n_rows, int slot, int length,
                         Rows scores) {
  for (int done = 0; done < length;) {
    const int width = std::min({kTileVectors * kLanes, length - done, cache.capacity - slot});
    const float* keys = cache.keys + std::ptrdiff_t{slot} * cache.size;
    multiply({.a = queries,
              .b = keys,
              .b_row = kLanes,
              .b_vector = cache.size * kLanes,
              .depth = cache.size,
              .c = scores.from(0, done),
              .width = width,
              .prefetch_from = cache.values + (keys - cache.keys)},
             n_rows);
    done += width;
    slot = slot + width == cache.capacity ? 0 : slot + width;
  }
}

// Scores `n_rows` queries against the table's last `n_needed` entries. Each score goes into the
// column with its entry's index.
FASTDT_INLINE void score_distances(const Distances& table, int size, Rows queries, int n_rows,
                                   int n_needed, Rows scores) {
  constexpr int kWidth = kTileVectors * kLanes;
  for (int entry = (table.count - n_needed) / kLanes * kLanes; entry < table.count;
       entry += kWidth) {
    const float* keys = table.keys + std::ptrdiff_t{entry} * size;
    multiply({.a = queries,
              .b = keys,
              .b_row = kLanes,
              .b_vector = size * kLanes,
              .depth = size,
              .c = scores.from(0, entry),
              .width = std::min(kWidth, table.count - entry),
              .bias = table.bias + entry,
              .prefetch_from = keys + kWidth * size},
             n_rows);
  }
}

// Sums the values of `length` positions from `slot`, with the given weights.
FASTDT_INLINE void mix(const HeadCache& cache, Rows weights, int n_rows, int slot, int length,
                       Rows target, bool accumulate) {
  for (int done = 0; done < length;) {
    const int depth = std::min({kBlockDepth, length - done, cache.capacity - slot});
    for (int column = 0; column < cache.size; column += kTileVectors * kLanes) {
      const float* values = cache.values + std::ptrdiff_t{slot} * cache.size + column;
      multiply({.a = weights.from(0, done),
                .b = values,
                .b_row = cache.size,
                .b_vector = kLanes,
                .depth = depth,
                .c = target.from(0, column),
                .width = std::min(kTileVectors * kLanes, cache.size - column),
                .accumulate = accumulate || done > 0,
                // The next head's keys, or the next layer's, follow these values.
                .prefetch_from = values + std::ptrdiff_t{cache.capacity} * cache.size},
               n_rows);
    }
    done += depth;
    slot = slot + depth == cache.capacity ? 0 : slot + depth;
  }
}

void attend(const HeadCache& cache, const Queries& queries, float* score_scratch) {
  for (int row = 0; row < queries.n_rows; row += kTileRows) {
    const int n_rows = std::min(kTileRows, queries.n_rows - row);
    const KeyRange* reach = queries.reach + row * queries.reach_stride;
    // Scores start at a whole vector of keys, `skipped` positions before the first one seen.
    const int slot = reach->first % cache.capacity, skipped = slot % kLanes;
    const std::int64_t origin = reach->first - skipped;
    const int end = reach[(n_rows - 1) * queries.reach_stride].last + 1 - origin;
    const int length = (end + kLanes - 1) / kLanes * kLanes;
    const Rows scores{score_scratch, length};

    const Distances& table = queries.distances;
    const Rows by_distance{scores[n_rows], table.count};
    if (table.keys) {
      score_distances(table, cache.size, queries.source.from(row), n_rows,
                      std::min(end - skipped, table.count), by_distance);
    }
    score(cache, queries.source.from(row), n_rows, slot - skipped, length, scores);
    for (int r = 0; r < n_rows; ++r, reach += queries.reach_stride) {
      if (table.bias) {
        const int n_seen = reach->last + 1 - reach->first;
        const float* entries = table.keys ? by_distance[r] : table.bias;
        add(scores[r] + (reach->first - origin), entries + table.count - n_seen, n_seen);
      }
      if (queries.bias) {
        const Rows seen = scores.from(r, reach->first - origin);
        const int n_seen = reach->last + 1 - reach->first;
        const std::ptrdiff_t start = (row + r) * queries.table_stride;
        if (queries.scale) {
          apply_as<Function::kMultiply>({{}, seen, seen, queries.scale + start}, 1, n_seen);
        }
        add(seen.data, queries.bias + start, n_seen);
      }
      softmax(scores[r], length, reach->first - origin, reach->last - origin);
    }
    mix(cache, scores.from(0, skipped), n_rows, slot, end - skipped, queries.target.from(row),
        queries.accumulate);
  }
}
