// A convolution and its gradients, which skip the zeros that ReLUs leave. Patches are never copied
// out of the images (there is no im2col), and their gradients are summed in place too.

// Computes sum[i] += factors[i][k] * row[k], for every factor that is not zero. factors(i) gives
// the address of sum i's factors, and sum(i, v) and row(k, v) give the addresses of vector v.
// `depth` is at most kSparseDepth.
template <int kVectors>
FASTDT_INLINE void add_sparse(auto sum, auto factors, auto row, int n_sums, int depth) {
  std::uint64_t next = nonzero_inputs(factors(0), depth);
  for (int i = 0; i < n_sums; ++i) {
    std::uint64_t nonzero = next;
    if (i + 1 < n_sums) next = nonzero_inputs(factors(i + 1), depth);
    Vec sums[kVectors] = {};
    for (const float* own = factors(i); nonzero; nonzero &= nonzero - 1) {
      const std::ptrdiff_t k = __builtin_ctzll(nonzero);
      const Vec factor = splat(own[k]);
      FASTDT_UNROLL for (int v = 0; v < kVectors; ++v) sums[v] += factor * load(row(k, v));
    }
    FASTDT_UNROLL for (int v = 0; v < kVectors; ++v) store(sum(i, v), load(sum(i, v)) + sums[v]);
  }
}

// Calls work(n_vectors, column) on panels that cover `width`, the widest first. `n_vectors` is a
// compile-time constant.
template <int kVectors = kSparseVectors>
FASTDT_INLINE void for_each_panel(int width, auto work, int column = 0) {
  for (; column + kVectors * kLanes <= width; column += kVectors * kLanes) {
    work(std::integral_constant<int, kVectors>{}, column);
  }
  if constexpr (kVectors * kLanes > kMaxLanes) for_each_panel<kVectors / 2>(width, work, column);
}

// Up to kSparseDepth consecutive patches, so that one bit mask covers them.
struct Patches {
  int count;
  std::ptrdiff_t origins[kSparseDepth];  // the offset of each patch in the images
};

Patches locate_patches(const ReluConv& op, std::ptrdiff_t first) {
  Patches patches{int(std::min<std::ptrdiff_t>(kSparseDepth, op.n_patches() - first))};
  const int n_down = op.output_size(op.height), n_across = op.output_size(op.width);
  for (int p = 0; p < patches.count; ++p) {
    const std::ptrdiff_t row = (first + p) / n_across, x = (first + p) % n_across * op.stride;
    const std::ptrdiff_t y = row / n_down * op.height + row % n_down * op.stride;
    patches.origins[p] = y * op.line() + x * op.channels;
  }
  return patches;
}

// Pads a row to an odd number of cache lines, which spreads a panel over all of the cache's sets.
FASTDT_INLINE int staggered(int width) { return width | kMaxLanes; }

// `filters` [patch values, filters] and `outputs` [patches, filters] start at the panel's column.
template <int kVectors>
void add_outputs(const ReluConv& op, const Patches& patches, Rows filters, Rows outputs) {
  for (int y = 0; y < op.kernel; ++y) {
    for (int i = 0; i < op.run(); i += kSparseDepth) {
      const float* images = op.images + y * op.line() + i;
      const Rows panel = filters.from(y * op.run() + i);
      add_sparse<kVectors>([&](int p, int v) { return outputs[p] + v * kLanes; },
                           [&](int p) { return images + patches.origins[p]; },
                           [&](auto k, int v) { return panel[k] + v * kLanes; }, patches.count,
                           std::min(kSparseDepth, op.run() - i));
    }
  }
}

void relu_conv(const ReluConv& op, const float* bias) {
  const Scratch filters(op.patch_size(), staggered(op.n_filters));
  copy_transposed(filters.rows, {op.weight, op.patch_size()}, op.n_filters, op.patch_size());
  for (std::ptrdiff_t first = 0; first < op.n_patches(); first += kSparseDepth) {
    const Patches patches = locate_patches(op, first);
    const Rows outputs = Rows{op.output, op.n_filters}.from(first);
    for (int p = 0; p < patches.count; ++p) copy(outputs[p], bias, op.n_filters);
    for_each_panel(op.n_filters, [&](auto n_vectors, int column) {
      add_outputs<n_vectors>(op, patches, filters.rows.from(0, column), outputs.from(0, column));
    });
    activate(outputs, patches.count, op.n_filters, Activation::kRelu);
  }
}

struct BackwardScratch {
  Scratch filters;              // [filters, patch values]
  Scratch by_patch, by_filter;  // the gradients before the ReLU, and their transpose
};

// Adds to the gradients of one panel of every filter's and every patch's values.
template <int kVectors>
void add_gradients(const ReluConv& op, const ConvGradients& gradients, const Patches& patches,
                   const BackwardScratch& scratch, int column) {
  std::ptrdiff_t offsets[kVectors];  // from a patch's origin
  for (int v = 0, i = column; v < kVectors; ++v, i += kLanes) {
    offsets[v] = i / op.run() * op.line() + i % op.run();
  }
  const std::ptrdiff_t* origins = patches.origins;
  const Rows grad_filters{gradients.weight + column, op.patch_size()};
  add_sparse<kVectors>([&](int filter, int v) { return grad_filters[filter] + v * kLanes; },
                       [&](int filter) { return scratch.by_filter.rows[filter]; },
                       [&](auto p, int v) { return op.images + offsets[v] + origins[p]; },
                       op.n_filters, patches.count);
  for (int first = 0; gradients.images && first < op.n_filters; first += kSparseDepth) {
    const Rows panel = scratch.filters.rows.from(first, column);
    add_sparse<kVectors>([&](int p, int v) { return gradients.images + origins[p] + offsets[v]; },
                         [&](int p) { return scratch.by_patch.rows[p] + first; },
                         [&](auto filter, int v) { return panel[filter] + v * kLanes; },
                         patches.count, std::min(kSparseDepth, op.n_filters - first));
  }
}

void relu_conv_backward(const ReluConv& op, const ConvGradients& gradients) {
  const int patch_size = op.patch_size(), n_filters = op.n_filters;
  const BackwardScratch scratch{
      {n_filters, staggered(patch_size)}, {kSparseDepth, n_filters}, {n_filters, kSparseDepth}};
  for (std::ptrdiff_t filter = 0; filter < n_filters; ++filter) {
    copy(scratch.filters.rows[filter], op.weight + filter * patch_size, patch_size);
  }
  const Rows by_patch = scratch.by_patch.rows;
  for (std::ptrdiff_t first = 0; first < op.n_patches(); first += kSparseDepth) {
    const Patches patches = locate_patches(op, first);
    for (int p = 0; p < patches.count; ++p) {
      const float* patch = op.images + patches.origins[p];
      for (int y = 0; y < op.kernel; ++y) prefetch<false>(patch + y * op.line());
      const std::ptrdiff_t output = (first + p) * n_filters;
      copy_gated(by_patch[p], gradients.output + output, op.output + output, n_filters);
      add(gradients.bias, by_patch[p], n_filters);
    }
    copy_transposed(scratch.by_filter.rows, by_patch, patches.count, n_filters);
    for_each_panel(patch_size, [&](auto n_vectors, int column) {
      add_gradients<n_vectors>(op, gradients, patches, scratch, column);
    });
  }
}
