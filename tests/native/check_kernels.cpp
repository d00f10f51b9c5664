// Every kernel of every instruction set against a scalar twin, with guard values after each row.
#include <algorithm>
#include <bit>

#include "check.h"
#include "program/program.h"

namespace {

using namespace fastdt;
using namespace fastdt::simd;

struct Matrix {
  Matrix(int n_rows, int width)
      : width(width), values(random_floats(n_rows * (width + kMaxLanes))), before(values) {}

  Rows rows() { return {values.data(), width + kMaxLanes}; }
  double was(int row, int column) const { return before[row * (width + kMaxLanes) + column]; }

  template <typename Expected>
  void expect(const Expected& expected, double tolerance, const char* what) {
    for (int i = 0; i < std::ssize(values); ++i) {
      const int row = i / (width + kMaxLanes), column = i % (width + kMaxLanes);
      if (column < width) expect_near(values[i], expected(row, column), tolerance, what);
      if (column >= width) expect_near(values[i], before[i], 0, "guard value");
    }
  }

  int width;
  std::vector<float> values, before;
};

void check_linear(const Kernels& kernels, Packing packing, int n_rows, int inputs, int outputs) {
  Program program(kernels, 0,
                  packing == Packing::kBfloat16 ? Precision::kBfloat16 : Precision::kFloat32);
  const auto weight = random_floats(inputs * outputs, 1 / std::sqrt(inputs));
  const auto bias = random_floats(outputs);
  const PackedWeights packed =
      program.pack(weight, bias, {.sparse_input = packing == Packing::kSparseInput});
  Matrix source(n_rows, inputs), target(n_rows, outputs);
  const float threshold = generator() % 2;  // half zeros, or mostly zeros
  for (float& value : source.values) value = value > threshold ? value : 0;
  const bool relu = generator() % 2;
  kernels.linear(packed,
                 {source.rows(), target.rows(), n_rows,
                  relu ? Activation::kRelu : Activation::kIdentity, !relu},
                 0, packed.n_panels());
  target.expect(
      [&](int row, int column) {
        double sum = bias[column];
        for (int k = 0; k < inputs; ++k) sum += source.rows()[row][k] * weight[column * inputs + k];
        return relu ? std::max(sum, 0.) : sum + target.was(row, column);
      },
      packing == Packing::kBfloat16 ? 4e-2 : 1e-5, "linear");
}

// 0x7fffffff is the NaN that a GPU makes.
void check_nan_weight_in_bfloat16(const Kernels& kernels) {
  Program program(kernels, 0, Precision::kBfloat16);
  const float weight[] = {std::bit_cast<float>(0x7fffffff)}, bias[] = {0};
  Matrix source(1, 1), target(1, 1);
  kernels.linear(program.pack(weight, bias, {}), {source.rows(), target.rows(), 1}, 0, 1);
  expect_true(std::isnan(target.values[0]), "a NaN weight gives NaN");
}

void check_norm(const Kernels& kernels, int width) {
  Matrix x(4, width);
  const auto gain = random_floats(width + kMaxLanes), bias = random_floats(width + kMaxLanes);
  kernels.norm(x.rows(), x.rows(), 4, width, 1e-3, gain.data(), bias.data());
  x.expect(
      [&](int row, int column) {
        double mean = 0, variance = 0;
        for (int i = 0; i < width; ++i) mean += x.was(row, i) / width;
        for (int i = 0; i < width; ++i) variance += std::pow(x.was(row, i) - mean, 2) / width;
        return (x.was(row, column) - mean) / std::sqrt(variance + 1e-3) * gain[column] +
               bias[column];
      },
      1e-5, "norm");
}

void check_activations(const Kernels& kernels, int width) {
  const std::pair<Activation, double (*)(double)> twins[] = {
      {Activation::kRelu, [](double x) { return std::max(x, 0.); }},
      {Activation::kGelu, [](double x) { return x * std::erfc(-x / std::sqrt(2)) / 2; }},
      {Activation::kGeluTanh,
       [](double x) {
         return x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
       }},
      {Activation::kTanh, [](double x) { return std::tanh(x); }},
      {Activation::kSilu, [](double x) { return x / (1 + std::exp(-x)); }}};
  for (const auto& twin : twins) {
    Matrix x(2, width);
    x.values[0] = x.before[0] = width % 2 ? 1e6 : -1e6;
    kernels.activate(x.rows(), 2, width, twin.first);
    x.expect([&](int row, int column) { return twin.second(x.was(row, column)); }, 1e-6,
             "activation");
  }
}

void check_gates(const Kernels& kernels, int width) {
  for (const Keep keep : {Keep::kNone, Keep::kRest, Keep::kAll}) {
    Matrix gate(2, width), source(2, width), target(2, width);
    const bool tanh = generator() % 2;
    kernels.gate({gate.rows(), source.rows(), target.rows(), tanh, keep}, 2, width);
    target.expect(
        [&](int row, int column) {
          const double open = 1 / (1 + std::exp(-gate.was(row, column))),
                       x = source.was(row, column);
          const double kept = keep == Keep::kRest ? 1 - open : keep == Keep::kAll;
          return open * (tanh ? std::tanh(x) : x) + kept * target.was(row, column);
        },
        1e-6, "gate");
  }
}

// Appends a sequence in uneven pieces, round a ring that holds NaN wherever nothing was written.
void check_attention(const Kernels& kernels, int size, bool with_bias, bool with_keys) {
  constexpr int kCapacity = 48, kLength = 150, kSpan = 21;
  std::vector<float> ring(2 * kCapacity * size + kMaxLanes, NAN),
      scores(score_scratch_size(kCapacity));
  const HeadCache cache{ring.data(), ring.data() + kCapacity * size, kCapacity, size};
  Matrix queries(kLength, size), keys(kLength, size), values(kLength, size), mixed(kLength, size);
  Program program(kernels, 0);
  const auto bias = random_floats(kSpan + 1),
             by_distance = random_floats(with_keys * (kSpan + 1) * size, 0.3);
  const Distances distances = with_bias ? program.pack_distances(by_distance, bias) : Distances{};
  std::vector<KeyRange> reach;
  for (int i = 0; i < kLength; ++i) reach.push_back({std::max(0, i - kSpan), i});
  for (int i = 0, n; i < kLength; i += n) {
    n = std::min<int>(1 + generator() % (kCapacity - kSpan), kLength - i);
    kernels.append(cache, keys.rows().from(i), values.rows().from(i), n, i);
    kernels.attend(
        cache, {queries.rows().from(i), mixed.rows().from(i), n, &reach[i], 1, false, distances},
        scores.data());
  }
  std::vector<double> weights(kLength);
  mixed.expect(
      [&](int row, int column) {
        double total = 0, sum = 0;
        for (int seen = reach[row].first; seen <= row; ++seen) {
          if (column == 0) {
            double score = with_bias ? bias[row - seen] : 0;
            for (int i = 0; i < size; ++i) {
              const double shift = with_keys ? by_distance[(row - seen) * size + i] : 0;
              score += queries.was(row, i) * (keys.was(seen, i) + shift);
            }
            weights[seen] = std::exp(score);
          }
          total += weights[seen];
          sum += weights[seen] * values.was(seen, column);
        }
        return sum / total;
      },
      3e-5, "attention");
}

void check_checksum(const Kernels& kernels, std::size_t size) {
  std::vector<std::uint32_t> key((size + 63) / 64 * 16), words(key.size());
  std::vector<std::byte> data(size);  // with no slack, so that reading past it is an error
  for (std::uint32_t& word : key) word = generator();
  for (std::byte& byte : data) byte = std::byte(generator());
  std::ranges::copy(data, reinterpret_cast<std::byte*>(words.data()));
  std::uint64_t sum = 0;
  for (std::size_t i = 0; i < words.size(); i += 2) {
    sum += std::uint64_t{words[i] + key[i]} * (words[i + 1] + key[i + 1]);
  }
  expect_true(kernels.checksum(data.data(), size, key.data()) == sum, "the checksums agree");
}

}  // namespace

void check_kernels() {
  for (const Kernels* kernels : available_kernels()) {
    for (int width = 1; width <= 2 * kMaxLanes + 1; ++width) {
      check_norm(*kernels, width);
      check_activations(*kernels, width);
      check_gates(*kernels, width);
    }
    for (int size = 1; size <= 200; ++size) check_checksum(*kernels, size);
    for (const int size : {1, 7, 16, 35, 70}) {
      for (const int tables : {0, 1, 2}) check_attention(*kernels, size, tables > 0, tables > 1);
    }
    for (const Packing packing : {Packing::kDense, Packing::kSparseInput, Packing::kBfloat16}) {
      for (const int n_rows : {1, 2, 3, 4, 5, 6, 7, 13}) {
        for (const int inputs : {1, 63, 261}) {
          for (const int outputs : {1, 31, 48, 129, 239}) {
            check_linear(*kernels, packing, n_rows, inputs, outputs);
          }
        }
      }
    }
    check_nan_weight_in_bfloat16(*kernels);
    check_integer_kernels(*kernels);
    std::printf("%s kernels agree\n", kernels->name);
  }
  check_emulated_vnni();
}
