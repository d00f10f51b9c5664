// Functions of each value by itself, or of two values in the same column.

// For the rarely used functions, which the C library computes.
template <typename Scalar>
FASTDT_INLINE Vec each_lane(Vec x, Vec y, Scalar scalar) {
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = scalar(x[lane], y[lane]);
  return x;
}

FASTDT_INLINE Vec exp(Vec x) {
  const Vec small = exp_of_negative(-magnitude(x));
  return x > 0 ? 1 / small : small;
}

// log(1 + x), by the series of 2 atanh(x / (2 + x)). For x from 0 to 1 its error is under 2e-8.
FASTDT_INLINE Vec log1p_of_fraction(Vec x) {
  const Vec z = x / (2 + x);
  Vec series{};
  FASTDT_UNROLL for (int n = 13; n > 0; n -= 2) series = series * z * z + 2.f / n;
  return series * z;
}

template <Function kFunction>
FASTDT_INLINE Vec evaluate(Vec x, Vec y) {
  using enum Function;
  const Vec one = splat(1), zero{};
  switch (kFunction) {
    case kIdentity:
      return x;
    case kRelu:
      return max(zero, x);
    case kGelu:
      return x * normal_cdf(x);
    case kGeluTanh:
      return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
    case kTanh:
      return tanh(x);
    case kSilu:
      return x * sigmoid(x);
    case kSigmoid:
      return sigmoid(x);
    case kExp:
      return exp(x);
    case kLog:
      return each_lane(x, y, [](float a, float) { return __builtin_logf(a); });
    case kLog1p:  // a softplus stays between 0 and 1
      if (nonzero_lanes(magnitude(x - 0.5f) <= 0.5f ? zero : one) == 0) return log1p_of_fraction(x);
      return magnitude(x - 0.5f) <= 0.5f
                 ? log1p_of_fraction(x)
                 : each_lane(x, y, [](float a, float) { return __builtin_log1pf(a); });
    case kSqrt:
      return each_lane(x, y, [](float a, float) { return __builtin_sqrtf(a); });
    case kReciprocal:
      return 1 / x;
    case kAbs:
      return magnitude(x);
    case kFloor:
      return each_lane(x, y, [](float a, float) { return __builtin_floorf(a); });
    case kSin:
      return each_lane(x, y, [](float a, float) { return __builtin_sinf(a); });
    case kCos:
      return each_lane(x, y, [](float a, float) { return __builtin_cosf(a); });
    case kErf:
      return 2 * normal_cdf(1.41421356f * x) - 1;
    case kAdd:
      return x + y;
    case kSubtract:
      return x - y;
    case kMultiply:
      return x * y;
    case kDivide:
      return x / y;
    case kPower:
      return each_lane(x, y, [](float a, float b) { return __builtin_powf(a, b); });
    case kMax:
      return x != x ? x : max(x, y);
    case kMin:
      return x != x ? x : min(x, y);
    case kLess:
      return x < y ? one : zero;
    case kGreater:
      return x > y ? one : zero;
    case kEqual:
      return x == y ? one : zero;
    case kKeepWhere:
      return y != 0 ? x : zero;
  }
}

template <Function kFunction>
void apply_as(const Application& given, int n_rows, int width) {
  const Application op = given;  // a copy stays in registers, whatever the stores overwrite
  for (int row = 0; row < n_rows; ++row) {
    for (int i = 0; i < width; i += kLanes) {
      Vec y{};
      if constexpr (is_binary(kFunction)) {
        const float* operand = op.operand + row * op.operand_stride;
        y = op.broadcast ? splat(*operand) : load_first(operand + i, width - i);
      }
      const Vec x = load_first(op.source[row] + i, width - i);
      store_first(op.target[row] + i, evaluate<kFunction>(x, y), width - i);
    }
  }
}

template <int... kIndex>
FASTDT_INLINE void apply_one_of(const Application& op, int n_rows, int width,
                                std::integer_sequence<int, kIndex...>) {
  static constexpr void (*kLoops[])(const Application&, int, int) = {apply_as<Function(kIndex)>...};
  kLoops[int(op.function)](op, n_rows, width);
}

void apply(const Application& op, int n_rows, int width) {
  apply_one_of(op, n_rows, width, std::make_integer_sequence<int, int(Function::kKeepWhere) + 1>());
}

void activate(Rows target, int n_rows, int width, Activation activation) {
  if (activation == Activation::kIdentity) return;
  apply({Function(activation), target, target}, n_rows, width);
}
