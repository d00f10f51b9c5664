// The int16 and int8 products against a scalar twin, on ordinary inputs and on the worst.
#include <algorithm>
#include <cfloat>
#include <cstring>

#include "check.h"
#include "program/program.h"

namespace {

using namespace fastdt;
using namespace fastdt::simd;

constexpr float kGuard = 77;

struct Case {
  Precision precision;
  int inputs;
  std::vector<float> source, weight, bias;  // [rows][inputs], [outputs][inputs] and [outputs]
  bool sparse = false, relu = false, accumulate = false;

  int n_rows() const { return source.size() / inputs; }
  int outputs() const { return bias.size(); }
};

// Targets start at kGuard.
struct Result {
  Result(const Kernels& kernels, const Case& given, int first_row, int n_rows)
      : program(kernels, 0, given.precision),
        weights(program.pack(given.weight, given.bias, {.sparse_input = given.sparse})),
        blocks(n_rows * weights.n_blocks()),
        stride(given.outputs() + kMaxLanes),
        values(n_rows * stride, kGuard) {
    const Rows source{const_cast<float*>(&given.source[first_row * given.inputs]), given.inputs};
    const QuantisedRows quantised{blocks.data(), weights.n_blocks()};
    const Activation activation = given.relu ? Activation::kRelu : Activation::kIdentity;
    kernels.integer->quantise(weights, source, n_rows, quantised);
    kernels.integer->linear(weights, quantised,
                            {{}, {values.data(), stride}, n_rows, activation, given.accumulate}, 0,
                            weights.n_panels());
  }

  float at(int row, int column) const { return values[row * stride + column]; }

  Program program;
  PackedWeights weights;
  std::vector<QuantisedBlock> blocks;
  int stride;
  std::vector<float> values;
};

template <typename Integer>
Integer element(const void* words, int index) {
  Integer value;
  std::memcpy(&value, static_cast<const Integer*>(words) + index, sizeof value);
  return value;
}

// Reads the integers back, checks that each is the nearest to its float, and multiplies them in 64
// bits. So a sum that wrapped around or saturated would differ.
double twin(const Kernels& kernels, const Case& given, const Result& result, int row, int column,
            double& size) {
  const PackedWeights& packed = result.weights;
  const bool int16 = given.precision == Precision::kInt16;
  const bool offset = std::strcmp(kernels.name, "neon_dot") == 0;
  const int per_word = int16 ? 2 : 4, header = header_rows(packed.packing);
  const int first = column / packed.panel_width * packed.panel_width;
  const int width = std::min(packed.panel_width, packed.outputs - first);
  const int stride = padded(width, kernels.lanes);
  const float* b = packed.panels + first * packed.depth() + column - first;
  double total = given.bias[column] + given.accumulate * kGuard;
  size = std::abs(given.bias[column]) + given.accumulate * kGuard;
  for (int index = 0; index < packed.n_blocks(); ++index) {
    const QuantisedBlock& a = result.blocks[row * packed.n_blocks() + index];
    std::int64_t sum = 0;
    for (int i = 0, k = index * kQuantisedInputs; i < kQuantisedInputs && k < given.inputs;
         ++i, ++k) {
      const float* word = b + (header + i / per_word) * stride;
      const std::int64_t x = int16 ? element<std::int16_t>(a.words, i)
                                   : element<std::uint8_t>(a.words, i) - int(a.zero_point);
      const int w = int16    ? element<std::int16_t>(word, i % 2)
                    : offset ? element<std::uint8_t>(word, i % 4) - 128
                             : element<std::int8_t>(word, i % 4);
      expect_near(x * double{a.step}, given.source[row * given.inputs + k], 0.51 * a.step,
                  "quantised activation");
      expect_near(w * double{*b}, given.weight[column * given.inputs + k], 0.51 * *b,
                  "quantised weight");
      sum += x * w;
    }
    const double term = sum * double{a.step} * *b;
    total += term;
    size += std::abs(term);
    b += (header + packed.block_words(index)) * stride;
  }
  return given.relu ? std::max(total, 0.) : total;
}

void check(const Kernels& kernels, const Case& given) {
  const Result result(kernels, given, 0, given.n_rows());
  const double rounding = (result.weights.n_blocks() + 2) * FLT_EPSILON;
  for (int row = 0; row < given.n_rows(); ++row) {
    const Result alone(kernels, given, row, 1);
    for (int column = 0; column < result.stride; ++column) {
      double size = 0;
      const double expected =
          column < given.outputs() ? twin(kernels, given, result, row, column, size) : kGuard;
      expect_near(result.at(row, column), expected, rounding * size + 1e-34, "integer product");
      expect_near(alone.at(0, column), result.at(row, column), 0, "a row by itself");
    }
  }
}

Case random_case(Precision precision, int n_rows, int inputs, int outputs) {
  return {precision, inputs, random_floats(n_rows * inputs), random_floats(outputs * inputs),
          random_floats(outputs)};
}

void check_shapes(const Kernels& kernels, Precision precision) {
  for (const int n_rows : {1, 2, 3, 4, 5, 6, 7, 13}) {
    for (const auto& [inputs, outputs] : {std::pair{48, 32}, {63, 41}, {128, 129}, {261, 103}}) {
      for (const bool sparse : {false, true}) {
        Case given = random_case(precision, n_rows, inputs, outputs);
        given.sparse = sparse;
        given.relu = generator() % 2;
        given.accumulate = !given.relu && generator() % 2;
        // Rows differ in their share of zeros, so that a row by itself may take another path.
        for (int i = 0; sparse && i < n_rows * inputs; ++i) {
          if (given.source[i] < 2 - i / inputs % 3) given.source[i] = 0;
        }
        check(kernels, given);
      }
    }
  }
}

// Rows that are parallel to the weights give the largest sums that there can be.
void check_extremes(const Kernels& kernels, Precision precision, int inputs, float size) {
  float (*const patterns[])(int) = {[](int) { return 1.f; },
                                    [](int) { return -1.f; },
                                    [](int) { return 0.f; },
                                    [](int i) { return i % 2 ? -1.f : 1.f; },
                                    [](int i) { return i % 128 < 2 ? 1.f : 0.f; },
                                    [](int i) { return i % 128 < 3 ? -1.f : 0.f; },
                                    [](int i) { return i == 5 ? 1.f : 1e-6f; },
                                    [](int i) { return i % 4 < 2 ? 1.f : -1.f; }};
  const int n = std::size(patterns);
  Case given{precision, inputs, {}, {}, std::vector<float>(4 * n)};
  for (int i = 0; i < n * inputs; ++i)
    given.source.push_back(size * patterns[i / inputs](i % inputs));
  for (int i = 0; i < 4 * n * inputs; ++i) {
    given.weight.push_back(patterns[i / inputs % n](i % inputs) / (size > 1 ? 1e6f : 1));
  }
  check(kernels, given);
}

void check_non_finite(const Kernels& kernels, Precision precision, float bad, bool sparse) {
  for (const int column : {0, 77, 130, 199}) {
    Case given = random_case(precision, 2, 200, 128);
    given.sparse = given.relu = sparse;
    if (sparse) std::ranges::fill(given.source, 0);
    given.source[column] = bad;
    const Result result(kernels, given, 0, 2);
    for (int i = 0; i < given.outputs(); ++i) {
      expect_true(!std::isfinite(result.at(0, i)), "a non-finite value shows in its row");
      expect_true(std::isfinite(result.at(1, i)), "the next row is finite");
    }
  }
}

}  // namespace

void check_integer_kernels(const Kernels& kernels) {
  for (const Precision precision : {Precision::kInt16, Precision::kInt8}) {
    check_shapes(kernels, precision);
    for (const float size : {1e-42f, 1e-29f, 1e-16f, 1.f, 1e12f, 2e18f, FLT_MAX}) {
      check_extremes(kernels, precision, 200, size);
    }
    check_extremes(kernels, precision, 9'000, 1);
    for (const float bad : {NAN, INFINITY, -INFINITY}) {
      for (const bool sparse : {false, true}) check_non_finite(kernels, precision, bad, sparse);
    }
  }
}
