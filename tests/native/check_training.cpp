// The training kernels against scalar twins. No array has slack, so a sanitizer sees any overrun.
#include <algorithm>
#include <numeric>

#include "check.h"
#include "simd/training.h"

namespace {

using namespace fastdt::simd;
using Floats = std::vector<float>;
using Sums = std::vector<double>;

Floats half_zeros(std::size_t n) {
  Floats values = random_floats(n);
  for (float& value : values) value = std::max(value, 0.f);
  return values;
}

void expect_all_near(const Floats& actual, const Sums& expected, const char* what) {
  double largest = 1;
  for (const double value : expected) largest = std::max(largest, std::abs(value));
  for (std::size_t i = 0; i < actual.size(); ++i) {
    expect_near(actual[i], expected[i], 1e-5 * largest, what);
  }
}

enum class Transposed { kNeither, kLeft, kRight };

void check_product(const TrainingKernels& kernels, Transposed transposed, bool sparse, int n_rows,
                   int depth, int width) {
  Floats left = half_zeros(n_rows * depth), right = random_floats(depth * width);
  Floats bias = random_floats(width), gate = half_zeros(n_rows * width), column_sums(width);
  const bool accumulate = generator() % 2 == 0;
  const Floats before = accumulate ? random_floats(gate.size()) : Floats(gate.size(), NAN);
  Floats target = before;
  const auto matrix = [](Floats& values, int n_rows, int width, bool transposed) {
    return Matrix{{values.data(), transposed ? n_rows : width}, transposed};
  };
  const auto at = [](const Matrix& matrix, int row, int column) -> double {
    return matrix.transposed ? matrix.stored[column][row] : matrix.stored[row][column];
  };
  const MatrixProduct op{.left = matrix(left, n_rows, depth, transposed == Transposed::kLeft),
                         .right = matrix(right, depth, width, transposed == Transposed::kRight),
                         .target = {target.data(), width},
                         .n_rows = n_rows,
                         .depth = depth,
                         .width = width,
                         .bias = generator() % 2 ? bias.data() : nullptr,
                         .relu = generator() % 2 == 0,
                         .sparse = sparse,
                         .gate = {generator() % 2 ? gate.data() : nullptr, width},
                         .accumulate = accumulate,
                         .column_sums = column_sums.data()};
  kernels.multiply_matrices(op);
  Sums expected, by_column(width);
  for (int row = 0; row < n_rows; ++row) {
    for (int column = 0; column < width; ++column) {
      double sum = (op.bias ? bias[column] : 0) + (accumulate ? before[row * width + column] : 0);
      for (int k = 0; k < depth; ++k) sum += at(op.left, row, k) * at(op.right, k, column);
      const bool shut = (op.relu && sum < 0) || (op.gate.data && op.gate[row][column] == 0);
      expected.push_back(shut ? 0 : sum);
      by_column[column] += expected.back();
    }
  }
  expect_all_near(target, expected, "product");
  expect_all_near(column_sums, by_column, "a product's column sums");
}

// Queries, keys, values and their mixture, or the gradients of those.
template <typename Values>
struct AttentionArrays {
  Values queries, keys, values, mixed;

  AttentionRows rows(int width) {
    return {{queries.data(), width},
            {keys.data(), width},
            {values.data(), width},
            {mixed.data(), width}};
  }
};

// Each query sees its own key, and some of those that lie up to `ahead` after it or anywhere
// before.
void check_attention(const TrainingKernels& kernels, int n_queries, int n_keys, int size, int ahead,
                     bool drops) {
  constexpr int kHeads = 2, kLastDropped = -10000;
  const int width = kHeads * size, n_asking = n_queries * width, n_seen = n_keys * width;
  std::vector<std::uint8_t> visible;
  for (int query = 0; query < n_queries; ++query) {
    const int own = (query + 1) * n_keys / n_queries - 1;
    for (int key = 0; key < n_keys; ++key) {
      visible.push_back(key == own || (key <= own + ahead && generator() % 2));
    }
  }
  std::vector<std::int16_t> noise(kHeads * visible.size() + kMaxLanes);
  for (auto& value : noise) value = generator() % 8 ? std::int16_t(generator()) : kLastDropped;
  AttentionArrays<Floats> x{random_floats(n_asking), random_floats(n_seen), random_floats(n_seen),
                            Floats(n_asking, NAN)},
      gradients{x.mixed, Floats(n_seen, NAN), Floats(n_seen, NAN), random_floats(n_asking)};
  Floats saved(kHeads * n_queries * padded(n_keys), NAN);
  std::vector<int> n_reached(n_queries);
  const WindowAttention op{x.rows(width), n_queries,        n_keys,       kHeads,
                           size,          drops ? 1.5f : 1, saved.data(), n_reached.data()};
  kernels.attend_window(op, visible.data(), {drops ? noise.data() : nullptr, kLastDropped});
  kernels.attend_window_backward(op, gradients.rows(width));

  // The mixture itself, and the gradients of the rest.
  AttentionArrays<Sums> expected{Sums(n_asking), Sums(n_seen), Sums(n_seen), Sums(n_asking)};
  const auto dot = [&](const float* a, const float* b) {
    return std::inner_product(a, a + size, b, 0.);
  };
  for (int row = 0; row < kHeads * n_queries; ++row) {
    const int query = row % n_queries, column = row / n_queries * size, q = query * width + column;
    Sums weights(n_keys), factors(n_keys), grad_weights(n_keys);
    for (int key = 0, k = column; key < n_keys; ++key, k += width) {
      const double score = dot(&x.queries[q], &x.keys[k]) / std::sqrt(size);
      weights[key] = visible[query * n_keys + key] ? std::exp(score) : 0;
      factors[key] = drops && noise[row * n_keys + key] <= kLastDropped ? 0 : op.kept_scale;
      grad_weights[key] = factors[key] * dot(&gradients.mixed[q], &x.values[k]);
    }
    const double total = std::accumulate(weights.begin(), weights.end(), 0.);
    for (double& weight : weights) weight /= total;
    const double mean =
        std::inner_product(weights.begin(), weights.end(), grad_weights.begin(), 0.);
    for (int key = 0, k = column; key < n_keys; ++key, k += width) {
      const double grad_score = weights[key] * (grad_weights[key] - mean) / std::sqrt(size);
      for (int i = 0; i < size; ++i) {
        expected.mixed[q + i] += weights[key] * factors[key] * x.values[k + i];
        expected.values[k + i] += weights[key] * factors[key] * gradients.mixed[q + i];
        expected.queries[q + i] += grad_score * x.keys[k + i];
        expected.keys[k + i] += grad_score * x.queries[q + i];
      }
    }
  }
  expect_all_near(x.mixed, expected.mixed, "window attention");
  expect_all_near(gradients.queries, expected.queries, "the queries' gradient");
  expect_all_near(gradients.keys, expected.keys, "the keys' gradient");
  expect_all_near(gradients.values, expected.values, "the values' gradient");
}

// Only the sizes of `op` are read.
void check_conv(const TrainingKernels& kernels, ReluConv op, bool to_images) {
  Floats images = half_zeros(op.n_images * op.height * op.line());
  Floats weight = random_floats(op.n_filters * op.patch_size()), bias = random_floats(op.n_filters);
  Floats output(op.n_patches() * op.n_filters, NAN), grad_output = random_floats(output.size());
  Floats grad_images(images.size(), 1), grad_weight(weight.size(), 1), grad_bias(bias.size(), 1);
  op.images = images.data(), op.weight = weight.data(), op.output = output.data();
  kernels.relu_conv(op, bias.data());
  kernels.relu_conv_backward(op, {to_images ? grad_images.data() : nullptr, grad_weight.data(),
                                  grad_output.data(), grad_bias.data()});

  Sums outputs, for_images(images.size(), 1), for_weight(weight.size(), 1),
      for_bias(bias.size(), 1);
  const auto add_patch = [&](int origin) {
    const auto pixel = [&](int i) { return origin + i / op.run() * op.line() + i % op.run(); };
    for (int filter = 0, size = op.patch_size(); filter < op.n_filters; ++filter) {
      // The kernel's own output decides, since rounding may put a sum on either side of zero.
      const double gradient = output[outputs.size()] > 0 ? grad_output[outputs.size()] : 0;
      double sum = bias[filter];
      for (int i = 0; i < size; ++i) {
        sum += images[pixel(i)] * weight[filter * size + i];
        for_weight[filter * size + i] += gradient * images[pixel(i)];
        if (to_images) for_images[pixel(i)] += gradient * weight[filter * size + i];
      }
      for_bias[filter] += gradient;
      outputs.push_back(std::max(sum, 0.));
    }
  };
  for (int image = 0; image < op.n_images; ++image) {
    for (int y = 0; y + op.kernel <= op.height; y += op.stride) {
      for (int x = 0; x + op.kernel <= op.width; x += op.stride) {
        add_patch(((image * op.height + y) * op.width + x) * op.channels);
      }
    }
  }
  expect_all_near(output, outputs, "convolution");
  expect_all_near(grad_images, for_images, "the images' gradient");
  expect_all_near(grad_weight, for_weight, "the filters' gradient");
  expect_all_near(grad_bias, for_bias, "the biases' gradient");
}

}  // namespace

void check_training() {
  for (const Kernels* all : available_kernels()) {
    const TrainingKernels& kernels = *all->training;
    for (const bool sparse : {false, true}) {
      for (const int n : {1, 2, 3, 7, 131}) {  // the one size that need not be whole vectors
        for (const Transposed transposed : {Transposed::kNeither, Transposed::kRight}) {
          check_product(kernels, transposed, sparse, n, 16, 144);
          check_product(kernels, transposed, sparse, n, 144, 48);
        }
        check_product(kernels, Transposed::kLeft, sparse, 16, n, 144);
        check_product(kernels, Transposed::kLeft, sparse, 528, n, 16);
      }
    }
    for (const bool drops : {false, true}) {
      for (const int ahead : {0, 40}) {
        check_attention(kernels, 1, 1, 16, ahead, drops);
        check_attention(kernels, 7, 21, 80, ahead, drops);
        check_attention(kernels, 16, 32, 32, ahead, drops);
        check_attention(kernels, 67, 67, 16, ahead, drops);
      }
    }
    // Images, height, width, channels, filters, kernel and stride.
    check_conv(kernels, {{}, {}, {}, 1, 1, 1, 16, 16, 1, 1}, true);
    check_conv(kernels, {{}, {}, {}, 3, 13, 12, 4, 16, 4, 2}, false);
    check_conv(kernels, {{}, {}, {}, 5, 6, 7, 16, 16, 3, 1}, true);
    check_conv(kernels, {{}, {}, {}, 1, 6, 5, 40, 240, 2, 3}, true);
    std::printf("%s training agrees\n", all->name);
  }
}
