// Products of matrices that change with every call, and attention with dropout and a gradient.

enum Contents { kZeros, kUnset };

// A temporary matrix, aligned to a cache line.
class Scratch {
 public:
  Scratch(std::ptrdiff_t n_rows, int width, Contents contents = kZeros)
      : lines_(new Line[n_rows * padded(width) / kMaxLanes]),
        rows{lines_[0].values, padded(width)} {
    if (contents == kZeros) std::memset(rows.data, 0, n_rows * rows.stride * sizeof(float));
  }

 private:
  struct alignas(64) Line {
    float values[kMaxLanes];
  };
  std::unique_ptr<Line[]> lines_;

 public:
  const Rows rows;
};

// Transposes source [n_rows, width] into target [width, n_rows]. Each row of the target is padded
// to whole vectors with its last value.
void copy_transposed(Rows target, Rows source, int n_rows, int width) {
  for (int row = 0; row < n_rows; row += kLanes) {
    for (int column = 0; column < width; column += kLanes) {
      Vec square[kLanes];
      FASTDT_UNROLL for (int i = 0; i < kLanes; ++i) {
        square[i] = load(source[std::min(row + i, n_rows - 1)] + column);
        // The hardware prefetcher cannot follow this many short streams.
        prefetch<false>(source[row + i + 2 * kLanes] + column);
      }
      transpose(square, EachLane{});
      FASTDT_UNROLL for (int i = 0; i < kLanes; ++i) store(target[column + i] + row, square[i]);
    }
  }
}

// A ReLU's backward pass, where `gate` is its output.
FASTDT_INLINE void copy_gated(float* target, const float* source, const float* gate, int width) {
  for (int i = 0; i < width; i += kLanes) {
    store(target + i, load(gate + i) == 0 ? Vec{} : load(source + i));
  }
}

// Packs as many rows of `right` as `weights` has inputs, from row `first` on.
void pack(float* panels, const PackedWeights& weights, Matrix right, int first) {
  for (int column = 0; column < weights.outputs; column += weights.panel_width) {
    const int width = std::min(weights.panel_width, weights.outputs - column);
    const Rows panel{panels + std::ptrdiff_t{column} * weights.inputs, width};
    if (right.transposed) {
      copy_transposed(panel, right.stored.from(column, first), width, weights.inputs);
      continue;
    }
    for (int k = 0; k < weights.inputs; ++k)
      copy(panel[k], right.stored[first + k] + column, width);
  }
}

void multiply_matrices(const MatrixProduct& op) {
  // A transposed `left` has a large depth, so it is multiplied one slice of that depth at a time.
  const bool sliced = op.left.transposed;
  const int depth_step = sliced ? (op.sparse ? kSparseDepth : kBlockDepth) : op.depth;
  const int row_step = sliced ? 512 : 96;
  const Scratch panels(depth_step, op.width, kUnset), no_bias(1, op.width);
  const Scratch slice(sliced ? row_step : 1, depth_step + kMaxLanes);
  for (int k = 0; k < op.depth; k += depth_step) {
    const bool last = k + depth_step >= op.depth;
    const PackedWeights weights{.panels = panels.rows.data,
                                .bias = op.bias && last ? op.bias : no_bias.rows.data,
                                .inputs = std::min(depth_step, op.depth - k),
                                .outputs = op.width,
                                .panel_width = (op.sparse ? kSparseVectors : kTileVectors) * kLanes,
                                .packing = op.sparse ? Packing::kSparseInput : Packing::kDense};
    pack(panels.rows.data, weights, op.right, k);
    for (int row = 0; row < op.n_rows; row += row_step) {
      const int n_rows = std::min(row_step, op.n_rows - row);
      if (sliced) copy_transposed(slice.rows, op.left.stored.from(k, row), weights.inputs, n_rows);
      const Product product{.source = sliced ? slice.rows : op.left.stored.from(row),
                            .target = op.target.from(row),
                            .n_rows = n_rows,
                            .activation = op.relu && last ? Activation::kRelu : Activation{},
                            .accumulate = op.accumulate || k > 0};
      linear(weights, product, 0, weights.n_panels());
      for (int r = row; last && r < row + n_rows; ++r) {
        if (op.gate.data) copy_gated(op.target[r], op.target[r], op.gate[r], op.width);
        if (op.column_sums) add(op.column_sums, op.target[r], op.width);
      }
    }
  }
}

// c = a @ b, for up to kTileRows rows.
void multiply_rows(Rows c, Rows a, Rows b, int n_rows, int depth, int width) {
  for (int column = 0; column < width; column += kTileVectors * kLanes) {
    multiply({.a = a,
              .b = b.data + column,
              .b_row = b.stride,
              .b_vector = kLanes,
              .depth = depth,
              .c = c.from(0, column),
              .width = std::min(kTileVectors * kLanes, width - column),
              .prefetch_from = b.data},
             n_rows);
  }
}

FASTDT_INLINE AttentionRows head_of(const AttentionRows& all, int column) {
  return {all.queries.from(0, column), all.keys.from(0, column), all.values.from(0, column),
          all.mixed.from(0, column)};
}

FASTDT_INLINE Rows weights_of(const WindowAttention& op, int head) {
  return Rows{op.weights, padded(op.n_keys)}.from(std::ptrdiff_t{head} * op.n_queries);
}

FASTDT_INLINE Ints is_kept(Dropout dropout, std::ptrdiff_t first) {
  if (!dropout.noise) return ~Ints{};
  typedef std::int16_t Noise __attribute__((vector_size(2 * kLanes)));
  Noise noise;
  std::memcpy(&noise, dropout.noise + first, sizeof noise);
  return __builtin_convertvector(noise, Ints) > dropout.last_dropped;
}

void attend_window(const WindowAttention& op, const std::uint8_t* visible, Dropout dropout) {
  const int size = op.head_size, n_keys = op.n_keys;
  const Scratch mask(op.n_queries, n_keys), keys(size, n_keys), scores(kTileRows, n_keys);
  for (int query = 0, n_reached = 1; query < op.n_queries; ++query, visible += n_keys) {
    float* row = mask.rows[query];
    for (int key = 0; key < n_keys; ++key) row[key] = visible[key] ? 0 : -kInfinity;
    int end = n_keys;
    while (end > n_reached && !visible[end - 1]) --end;
    op.n_reached[query] = n_reached = end;
  }
  const float scale = 1 / std::sqrt(float(size));
  for (int head = 0; head < op.n_heads; ++head) {
    const AttentionRows rows = head_of(op.rows, head * size);
    const Rows weights = weights_of(op, head);
    copy_transposed(keys.rows, rows.keys, n_keys, size);
    for (int query = 0; query < op.n_queries; query += kTileRows) {
      const int n_rows = std::min(kTileRows, op.n_queries - query);
      const int n_reached = op.n_reached[query + n_rows - 1], length = padded(n_reached);
      multiply_rows(scores.rows, rows.queries.from(query), keys.rows, n_rows, size, length);
      for (int r = 0; r < n_rows; ++r) {
        float* row = scores.rows[r];
        for (int i = 0; i < length; i += kLanes) {
          store(row + i, load(row + i) * scale + load(mask.rows[query + r] + i));
        }
        softmax(row, length, 0, n_reached - 1);
      }
      for (int r = 0; r < n_rows; ++r) {
        const std::ptrdiff_t first = (std::ptrdiff_t{head} * op.n_queries + query + r) * n_keys;
        for (int i = 0; i < length; i += kLanes) {
          const Vec weight = load(scores.rows[r] + i);
          const Ints kept = is_kept(dropout, first + i);
          store(weights[query + r] + i, kept ? weight : -weight);
          store(scores.rows[r] + i, kept ? weight * op.kept_scale : Vec{});
        }
      }
      multiply_rows(rows.mixed.from(query), scores.rows, rows.values, n_rows, n_reached, size);
    }
  }
}

// target [keys, size] = the transpose of by_query [queries, keys] @ source [queries, size]
void sum_over_queries(const WindowAttention& op, Rows target, Rows by_query, Rows source,
                      Rows by_key) {
  copy_transposed(by_key, by_query, op.n_queries, op.n_keys);
  for (int key = 0, first = 0; key < op.n_keys; key += kTileRows) {
    while (first + 1 < op.n_queries && op.n_reached[first] <= key) ++first;
    multiply_rows(target.from(key), by_key.from(key, first), source.from(first),
                  std::min(kTileRows, op.n_keys - key), op.n_queries - first, op.head_size);
  }
}

void attend_window_backward(const WindowAttention& op, const AttentionRows& all_gradients) {
  const int size = op.head_size, n_keys = op.n_keys;
  const Scratch values(size, n_keys), by_key(padded(n_keys), op.n_queries);
  const Scratch kept_weights(op.n_queries, n_keys), score_gradients(op.n_queries, n_keys);
  const float scale = 1 / std::sqrt(float(size));
  for (int head = 0; head < op.n_heads; ++head) {
    const AttentionRows rows = head_of(op.rows, head * size);
    const AttentionRows gradients = head_of(all_gradients, head * size);
    const Rows weights = weights_of(op, head);
    copy_transposed(values.rows, rows.values, n_keys, size);
    for (int query = 0; query < op.n_queries; query += kTileRows) {
      const int n_rows = std::min(kTileRows, op.n_queries - query);
      const int n_reached = op.n_reached[query + n_rows - 1], length = padded(n_reached);
      const Rows tile = score_gradients.rows.from(query);
      multiply_rows(tile, gradients.mixed.from(query), values.rows, n_rows, size, length);
      for (int r = 0; r < n_rows; ++r) {
        const float* weight = weights[query + r];
        Vec total{};
        for (int i = 0; i < length; i += kLanes) {
          const Vec kept = max(Vec{}, load(weight + i)) * op.kept_scale;
          const Vec share = kept * load(tile[r] + i);
          store(kept_weights.rows[query + r] + i, kept);
          store(tile[r] + i, share);
          total += share;
        }
        total = sum_of_lanes(total);
        for (int i = 0; i < length; i += kLanes) {
          store(tile[r] + i, (load(tile[r] + i) - magnitude(load(weight + i)) * total) * scale);
        }
      }
      multiply_rows(gradients.queries.from(query), tile, rows.keys, n_rows, n_reached, size);
    }
    sum_over_queries(op, gradients.keys, score_gradients.rows, rows.queries, by_key.rows);
    sum_over_queries(op, gradients.values, kept_weights.rows, gradients.mixed, by_key.rows);
  }
}
