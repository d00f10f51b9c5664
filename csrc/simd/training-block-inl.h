// A whole OneHeadBlock and its gradient. The steps between the products run on each window while
// it is in the cache, and none of them returns to Python.

FASTDT_INLINE Matrix as_stored(Rows rows) { return {rows, false}; }
FASTDT_INLINE Matrix transposed(Rows rows) { return {rows, true}; }

// Multiplies by the dropout's factors, so that a NaN shows even where it is dropped.
FASTDT_INLINE Vec dropped(Vec x, Dropout dropout, std::ptrdiff_t first, float kept_scale) {
  return x * (is_kept(dropout, first) ? splat(kept_scale) : Vec{});
}

FASTDT_INLINE Dropout skip(Dropout dropout, std::ptrdiff_t count) {
  return {dropout.noise ? dropout.noise + count : nullptr, dropout.last_dropped};
}

// branch = x + dropout(branch + bias)
void add_dropped(Rows branch, const float* bias, Rows x, int n_rows, int width, Dropout dropout,
                 float kept_scale) {
  for (int row = 0; row < n_rows; ++row, dropout = skip(dropout, width)) {
    for (int i = 0; i < width; i += kLanes) {
      const Vec update = dropped(load(branch[row] + i) + load(bias + i), dropout, i, kept_scale);
      store(branch[row] + i, load(x[row] + i) + update);
    }
  }
}

// Writes the branch's gradient, and adds to the bias's.
void add_dropped_backward(Rows grad_branch, float* grad_bias, Rows grad_output, int n_rows,
                          int width, Dropout dropout, float kept_scale) {
  for (int row = 0; row < n_rows; ++row, dropout = skip(dropout, width)) {
    for (int i = 0; i < width; i += kLanes) {
      const Vec gradient = dropped(load(grad_output[row] + i), dropout, i, kept_scale);
      store(grad_branch[row] + i, gradient);
      store(grad_bias + i, load(grad_bias + i) + gradient);
    }
  }
}

// Turns the gradient of a layer norm's output into that of its input `x`, and adds to `grad_norm`.
void norm_backward(Rows gradient, Rows x, int n_rows, int width, float eps, const float* gain,
                   Layer grad_norm) {
  const float share = 1.f / width;
  for (int row = 0; row < n_rows; ++row) {
    const float* input = x[row];
    float* result = gradient[row];
    Vec mean{}, variance{}, total{}, along{};
    for (int i = 0; i < width; i += kLanes) mean += load(input + i);
    mean = sum_of_lanes(mean) * share;
    for (int i = 0; i < width; i += kLanes) {
      const Vec centred = load(input + i) - mean, scaled = load(result + i) * load(gain + i);
      variance += centred * centred;
      total += scaled;
      along += scaled * centred;
    }
    const float scale = 1 / __builtin_sqrtf(sum_of_lanes(variance)[0] * share + eps);
    total = sum_of_lanes(total) * share;
    along = sum_of_lanes(along) * (share * scale);
    for (int i = 0; i < width; i += kLanes) {
      const Vec normed = (load(input + i) - mean) * scale, grad_output = load(result + i);
      store(grad_norm.weight + i, load(grad_norm.weight + i) + grad_output * normed);
      store(grad_norm.bias + i, load(grad_norm.bias + i) + grad_output);
      store(result + i, (grad_output * load(gain + i) - total - normed * along) * scale);
    }
  }
}

// The four square matrices of attention and their biases, or the gradients of those.
struct Projections {
  Projections(const BlockLayers& layers, std::ptrdiff_t width)
      : query{layers.qkv.weight, width},
        key(query.from(width)),
        value(query.from(2 * width)),
        out{layers.attention_out.weight, width},
        query_bias{layers.qkv.bias, width},
        value_bias(query_bias.from(2)) {}

  Rows query, key, value, out, query_bias, value_bias;
};

WindowAttention window_of(const OneHeadBlock& op, int window, Rows mixed) {
  const std::ptrdiff_t query = window * op.n_wanted(), key = window * op.n_tokens;
  return {{op.queries.from(query), op.normed.from(key), op.values.from(key), mixed},
          op.n_wanted(),
          op.n_tokens,
          1,
          op.width,
          op.kept_scale,
          op.weights + query * padded(op.n_tokens),
          op.n_reached + query};
}

void run_block(const OneHeadBlock& op, const std::uint8_t* visible, Rows output) {
  const int width = op.width, n_wanted = op.n_wanted(), hidden = op.hidden_width;
  const int n_keys = op.n_windows * op.n_tokens, n_queries = op.n_windows * n_wanted;
  const BlockLayers& layers = op.layers;
  const Projections plain(layers, width);
  const Rows to_query = op.folded, to_value = op.folded.from(width);
  const Scratch biases(2, width);
  multiply_matrices({transposed(plain.key), as_stored(plain.query), to_query, width, width, width});
  multiply_matrices({as_stored(plain.out), as_stored(plain.value), to_value, width, width, width});
  multiply_matrices(
      {as_stored(plain.query_bias), as_stored(plain.key), biases.rows, 1, width, width});
  multiply_matrices(
      {as_stored(plain.value_bias), transposed(plain.out), biases.rows.from(1), 1, width, width});

  norm(op.x, op.normed, n_keys, width, op.eps, layers.attention_norm.weight,
       layers.attention_norm.bias);
  multiply_matrices({as_stored(op.wanted(op.normed)), transposed(to_query), op.queries, n_queries,
                     width, width, biases.rows[0]});
  multiply_matrices({as_stored(op.normed), transposed(to_value), op.values, n_keys, width, width,
                     biases.rows[1]});
  for (int window = 0; window < op.n_windows; ++window) {
    const std::ptrdiff_t row = window * n_wanted;
    const Rows middle = op.middle.from(row);
    attend_window(window_of(op, window, middle), visible + row * op.n_tokens,
                  skip(op.weight_dropout, row * op.n_tokens));
    add_dropped(middle, layers.attention_out.bias, op.wanted(op.x).from(row), n_wanted, width,
                skip(op.attention_dropout, row * width), op.kept_scale);
    norm(middle, op.mlp_normed.from(row), n_wanted, width, op.eps, layers.mlp_norm.weight,
         layers.mlp_norm.bias);
  }

  multiply_matrices({as_stored(op.mlp_normed), transposed({layers.mlp_in.weight, width}), op.hidden,
                     n_queries, width, hidden, layers.mlp_in.bias, /*relu=*/true});
  multiply_matrices({as_stored(op.hidden), transposed({layers.mlp_out.weight, hidden}), output,
                     n_queries, hidden, width, nullptr, false, /*sparse=*/true});
  add_dropped(output, layers.mlp_out.bias, op.middle, n_queries, width, op.mlp_dropout,
              op.kept_scale);
}

// Writes the gradients of the MLP's layers and of its input, `grad_normed`.
void mlp_backward(const OneHeadBlock& op, Rows grad_output, Rows grad_normed,
                  const BlockLayers& grads) {
  const int width = op.width, hidden = op.hidden_width, n_rows = op.n_windows * op.n_wanted();
  const Scratch grad_update(n_rows, width, kUnset), grad_hidden(n_rows, hidden, kUnset);
  const Scratch grad_out(hidden, width, kUnset);
  const auto multiply_sparse = [](MatrixProduct product) {
    product.sparse = true;
    multiply_matrices(product);
  };
  add_dropped_backward(grad_update.rows, grads.mlp_out.bias, grad_output, n_rows, width,
                       op.mlp_dropout, op.kept_scale);
  multiply_sparse(
      {transposed(op.hidden), as_stored(grad_update.rows), grad_out.rows, hidden, n_rows, width});
  copy_transposed({grads.mlp_out.weight, hidden}, grad_out.rows, hidden, width);
  multiply_matrices({.left = as_stored(grad_update.rows),
                     .right = as_stored({op.layers.mlp_out.weight, hidden}),
                     .target = grad_hidden.rows,
                     .n_rows = n_rows,
                     .depth = width,
                     .width = hidden,
                     .gate = op.hidden,
                     .column_sums = grads.mlp_in.bias});
  multiply_sparse({transposed(grad_hidden.rows), as_stored(op.mlp_normed),
                   Rows{grads.mlp_in.weight, width}, hidden, n_rows, width});
  multiply_sparse({as_stored(grad_hidden.rows), as_stored({op.layers.mlp_in.weight, width}),
                   grad_normed, n_rows, hidden, width});
}

void add_product(MatrixProduct product) {
  product.accumulate = true;
  multiply_matrices(product);
}

// From the gradients of the folded matrices [2 * width, width] and biases [2, width].
void unfold_gradients(const Projections& plain, const Projections& grads, Rows grad_folded,
                      Rows grad_biases, int width) {
  const auto square = [width](Rows target, Matrix left, Matrix right) {
    multiply_matrices({left, right, target, width, width, width});
  };
  const auto add_outer = [width](Rows target, Rows column, Rows row) {
    add_product({as_stored({column.data, 1}), as_stored(row), target, width, 1, width});
  };
  square(grads.query, as_stored(plain.key), as_stored(grad_folded));
  square(grads.key, as_stored(plain.query), transposed(grad_folded));
  add_outer(grads.key, plain.query_bias, grad_biases);
  multiply_matrices(
      {as_stored(grad_biases), transposed(plain.key), grads.query_bias, 1, width, width});

  const Rows grad_value = grad_folded.from(width), grad_value_bias = grad_biases.from(1);
  square(grads.value, transposed(plain.out), as_stored(grad_value));
  square(grads.out, as_stored(grad_value), transposed(plain.value));
  add_outer(grads.out, grad_value_bias, plain.value_bias);
  multiply_matrices(
      {as_stored(grad_value_bias), as_stored(plain.out), grads.value_bias, 1, width, width});
}

void run_block_backward(const OneHeadBlock& op, Rows grad_output, Rows grad_x,
                        const BlockLayers& grads) {
  const int width = op.width, n_wanted = op.n_wanted();
  const int n_keys = op.n_windows * op.n_tokens, n_queries = op.n_windows * n_wanted;
  for (const Layer& layer : {grads.attention_norm, grads.mlp_norm})
    std::fill_n(layer.weight, width, 0.f);
  for (const Layer& layer :
       {grads.attention_norm, grads.attention_out, grads.mlp_norm, grads.mlp_out}) {
    std::fill_n(layer.bias, width, 0.f);
  }
  std::fill_n(grads.qkv.bias, 3 * width, 0.f);
  std::fill_n(grads.mlp_in.bias, op.hidden_width, 0.f);

  const Scratch grad_middle(n_queries, width, kUnset);
  mlp_backward(op, grad_output, grad_middle.rows, grads);

  const Scratch grad_queries(n_queries, width, kUnset), grad_values(n_keys, width, kUnset);
  const Scratch grad_mixed(n_wanted, width), grad_folded(2 * width, width), grad_biases(2, width);
  for (int window = 0; window < op.n_windows; ++window) {
    const std::ptrdiff_t row = window * n_wanted, key = window * op.n_tokens;
    const Rows middle = grad_middle.rows.from(row);
    norm_backward(middle, op.middle.from(row), n_wanted, width, op.eps, op.layers.mlp_norm.weight,
                  grads.mlp_norm);
    for (int r = 0; r < n_wanted; ++r) add(middle[r], grad_output[row + r], width);
    add_dropped_backward(grad_mixed.rows, grads.attention_out.bias, middle, n_wanted, width,
                         skip(op.attention_dropout, row * width), op.kept_scale);
    const AttentionRows gradients{grad_queries.rows.from(row), grad_x.from(key),
                                  grad_values.rows.from(key), grad_mixed.rows};
    attend_window_backward(window_of(op, window, grad_mixed.rows), gradients);
    for (int r = 0; r < n_wanted; ++r) add(grad_biases.rows[0], gradients.queries[r], width);
    for (int r = 0; r < op.n_tokens; ++r) add(grad_biases.rows[1], gradients.values[r], width);
  }

  // `grad_x` holds the keys' gradient. The normed tokens also made the queries and the values.
  multiply_matrices({transposed(grad_queries.rows), as_stored(op.wanted(op.normed)),
                     grad_folded.rows, width, n_queries, width});
  add_product({as_stored(grad_queries.rows), as_stored(op.folded), op.wanted(grad_x), n_queries,
               width, width});
  multiply_matrices({transposed(grad_values.rows), as_stored(op.normed),
                     grad_folded.rows.from(width), width, n_keys, width});
  add_product({as_stored(grad_values.rows), as_stored(op.folded.from(width)), grad_x, n_keys, width,
               width});
  for (int window = 0; window < op.n_windows; ++window) {
    const std::ptrdiff_t row = window * n_wanted, key = window * op.n_tokens;
    norm_backward(grad_x.from(key), op.x.from(key), op.n_tokens, width, op.eps,
                  op.layers.attention_norm.weight, grads.attention_norm);
    for (auto r = row; r < row + n_wanted; ++r)
      add(op.wanted(grad_x)[r], grad_middle.rows[r], width);
  }
  unfold_gradients({op.layers, width}, {grads, width}, grad_folded.rows, grad_biases.rows, width);
}
