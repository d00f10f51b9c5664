// Kernels that treat each row by itself.

template <Activation kActivation>
void activate_as(Rows target, int n_rows, int width) {
  for (int row = 0; row < n_rows; ++row) {
    for (int i = 0; i < width; i += kLanes) {
      Vec x = load_first(target[row] + i, width - i);
      if (kActivation == Activation::kRelu) x = max(Vec{}, x);
      if (kActivation == Activation::kGelu) x *= normal_cdf(x);
      if (kActivation == Activation::kGeluTanh) {
        x *= sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
      }
      if (kActivation == Activation::kTanh) x = tanh(x);
      if (kActivation == Activation::kSilu) x *= sigmoid(x);
      store_first(target[row] + i, x, width - i);
    }
  }
}

void activate(Rows target, int n_rows, int width, Activation activation) {
  switch (activation) {
    case Activation::kIdentity:
      return;
    case Activation::kRelu:
      return activate_as<Activation::kRelu>(target, n_rows, width);
    case Activation::kGelu:
      return activate_as<Activation::kGelu>(target, n_rows, width);
    case Activation::kGeluTanh:
      return activate_as<Activation::kGeluTanh>(target, n_rows, width);
    case Activation::kTanh:
      return activate_as<Activation::kTanh>(target, n_rows, width);
    case Activation::kSilu:
      return activate_as<Activation::kSilu>(target, n_rows, width);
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
