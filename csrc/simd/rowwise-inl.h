// Kernels that treat each row by itself.

void reduce(const float* source, float* target, int n_groups, int size, bool takes_max) {
  for (int group = 0; group < n_groups; ++group, source += size) {
    Vec total{}, peak = splat(-kInfinity);
    for (int i = 0; i < size; i += kLanes) {
      const Vec x = load_first(source + i, size - i);
      // `max` can skip a NaN, which must get through to be reported, so `total` carries it.
      total += takes_max ? (x != x ? x : Vec{}) : x;
      if (takes_max) peak = max(peak, lane_index() < size - i ? x : peak);
    }
    target[group] = sum_of_lanes(total)[0] + (takes_max ? max_of_lanes(peak)[0] : 0);
  }
}

void gather(const float* source, float* target, const int* indices, const float* fill, int width) {
  for (int i = 0; i < width; i += kLanes) {
    // Most gathers repeat values or whole runs of them, so most vectors need only one load.
    if (const int first = indices[i]; i + kLanes <= width && first >= 0) {
      Ints steps;
      std::memcpy(&steps, indices + i, sizeof steps);
      steps -= first;
      const bool repeats = nonzero_lanes((Vec)(steps != 0)) == 0;
      if (repeats || nonzero_lanes((Vec)(steps != lane_index())) == 0) {
        store(target + i, repeats ? splat(source[first]) : load(source + first));
        continue;
      }
    }
    for (int j = i; j < std::min(width, i + kLanes); ++j) {
      target[j] = indices[j] < 0 ? fill[j] : source[indices[j]];
    }
  }
}

void scan(const float* previous, const float* decay, const float* source, float* state,
          float* target, int width) {
  for (int i = 0; i < width; i += kLanes) {
    const Vec x = load(source + i) + load(decay + i) * load(previous + i);
    store_first(state + i, x, width - i);
    store_first(target + i, x, width - i);
  }
}

void gate(const Gating& op, int n_rows, int width) {
  for (int row = 0; row < n_rows; ++row) {
    for (int i = 0; i < width; i += kLanes) {
      const Vec open = sigmoid(load_first(op.gate[row] + i, width - i));
      const Vec source = load_first(op.source[row] + i, width - i);
      Vec x = open * (op.tanh ? tanh(source) : source);
      if (op.keep != Keep::kNone) {
        x += (op.keep == Keep::kRest ? 1 - open : splat(1)) *
             load_first(op.target[row] + i, width - i);
      }
      store_first(op.target[row] + i, x, width - i);
    }
  }
}

// Normalises several rows at once, because each one is a long chain of dependent instructions.
template <int kRows>
void norm_rows(Rows source, Rows target, int width, float eps, const float* gain,
               const float* bias) {
  const float share = 1.f / width;
  Vec mean[kRows] = {}, scale[kRows] = {};
  for (int i = 0; i < width; i += kLanes) {
    FASTDT_UNROLL for (int r = 0; r < kRows; ++r) mean[r] += load_first(source[r] + i, width - i);
  }
  FASTDT_UNROLL for (int r = 0; r < kRows; ++r) mean[r] = sum_of_lanes(mean[r]) * share;
  for (int i = 0; i < width; i += kLanes) {
    FASTDT_UNROLL for (int r = 0; r < kRows; ++r) {
      const Vec centred = keep_first(load(source[r] + i) - mean[r], width - i);
      scale[r] += centred * centred;
    }
  }
  FASTDT_UNROLL for (int r = 0; r < kRows; ++r) {
    scale[r] = splat(1 / __builtin_sqrtf(sum_of_lanes(scale[r])[0] * share + eps));
  }
  for (int i = 0; i < width; i += kLanes) {
    FASTDT_UNROLL for (int r = 0; r < kRows; ++r) {
      Vec x = (load(source[r] + i) - mean[r]) * scale[r];
      if (gain) x = x * load(gain + i) + load(bias + i);
      store_first(target[r] + i, x, width - i);
    }
  }
}

void norm(Rows source, Rows target, int n_rows, int width, float eps, const float* gain,
          const float* bias) {
  int row = 0;
  for (; row + 3 <= n_rows; row += 3) {
    norm_rows<3>(source.from(row), target.from(row), width, eps, gain, bias);
  }
  for (; row < n_rows; ++row) {
    norm_rows<1>(source.from(row), target.from(row), width, eps, gain, bias);
  }
}

void add(float* target, const float* source, int width) {
  for (int i = 0; i < width; i += kLanes) {
    store_first(target + i, load(target + i) + load(source + i), width - i);
  }
}

FASTDT_INLINE void copy(float* target, const float* source, int width) {
  for (int i = 0; i < width; i += kLanes) store_first(target + i, load(source + i), width - i);
}

void gather_patch(float* patch, const float* origin, const int* runs, int n_runs, int run_length) {
  if (run_length == 8) {  // the first Atari convolution, where a run is half an AVX-512 vector
    for (int r = 0; r < n_runs; ++r)
      std::memcpy(patch + 8 * r, origin + runs[r], 8 * sizeof(float));
    return;
  }
  for (int r = 0; r < n_runs; ++r) copy(patch + r * run_length, origin + runs[r], run_length);
}
