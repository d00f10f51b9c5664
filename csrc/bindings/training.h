// The training kernels on NumPy's views of tensors. Results go into arrays that the caller made.
#pragma once

#include <pybind11/stl.h>

#include <array>
#include <tuple>

#include "bindings/arguments.h"
#include "bindings/gil.h"
#include "simd/training.h"

namespace fastdt {

class BoundTrainingKernels {
 public:
  using AttentionArrays = std::array<py::array, 4>;  // queries, keys, values and output
  using ConvArrays = std::array<py::array, 3>;       // images, weight and output
  using LayerArrays = std::array<py::array, 12>;     // each layer's weight and bias
  using SavedArrays = std::array<py::array, 9>;      // in the order of OneHeadBlock's
  using NoiseArrays = std::optional<std::array<py::array, 3>>;
  // x, layers, saved, noise, last_dropped, kept_scale, eps and first_wanted
  using BlockArguments =
      std::tuple<py::array, LayerArrays, SavedArrays, NoiseArrays, int, float, float, int>;

  explicit BoundTrainingKernels(const simd::Kernels& kernels) : kernels_(*kernels.training) {}

  void multiply(const py::array& target, const py::array& left, const py::array& right,
                const std::optional<py::array>& bias, const std::optional<py::array>& gate,
                bool relu, bool sparse) const {
    const int n_rows = extent(left, 0), depth = extent(left, 1), width = extent(right, 1);
    const simd::MatrixProduct op{
        .left = matrix(left, n_rows, depth),
        .right = matrix(right, depth, width),
        .target = {output<float>(target, {n_rows, width}), width},
        .n_rows = n_rows,
        .depth = depth,
        .width = width,
        .bias = bias ? input<float>(*bias, {width}) : nullptr,
        .relu = relu,
        .sparse = sparse,
        .gate = {gate ? input<float>(*gate, {n_rows, width}) : nullptr, width}};
    require_whole_vectors(width);
    require(!(op.left.transposed && op.right.transposed), "only one factor can be transposed");
    without_gil([&] { kernels_.multiply_matrices(op); });
  }

  void attend(const AttentionArrays& arrays, const py::array& weights, const py::array& n_reached,
              float kept_scale, const py::array& visible, const std::optional<py::array>& noise,
              int last_dropped) const {
    const AttentionBatch windows(arrays, weights, n_reached, kept_scale);
    require_writeable(arrays[3]);
    const py::ssize_t n_queries = windows.first.n_queries, n_keys = windows.first.n_keys;
    const py::ssize_t per_window = windows.first.n_heads * n_queries * n_keys;
    const auto* masks = reinterpret_cast<const std::uint8_t*>(
        input<bool>(visible, {windows.count, 1, n_queries, n_keys}));
    const std::int16_t* all_noise =
        noise ? input<std::int16_t>(*noise, {windows.count * per_window + simd::kMaxLanes})
              : nullptr;
    without_gil([&] {
      for (py::ssize_t i = 0; i < windows.count; ++i) {
        kernels_.attend_window(windows[i], masks + i * n_queries * n_keys,
                               {all_noise ? all_noise + i * per_window : nullptr, last_dropped});
      }
    });
  }

  void attend_backward(const AttentionArrays& arrays, const py::array& weights,
                       const py::array& n_reached, float kept_scale,
                       const AttentionArrays& gradient_arrays) const {
    const AttentionBatch windows(arrays, weights, n_reached, kept_scale);
    const AttentionBatch gradients(gradient_arrays, weights, n_reached, kept_scale);
    require(gradients.first.n_keys == windows.first.n_keys &&
                gradients.first.head_size == windows.first.head_size,
            "the gradients have other shapes");
    for (int i = 0; i < 3; ++i) require_writeable(gradient_arrays[i]);
    require_reached({windows.first.n_reached, std::size_t(n_reached.size())}, windows.first.n_keys);
    without_gil([&] {
      for (py::ssize_t i = 0; i < windows.count; ++i) {
        kernels_.attend_window_backward(windows[i], gradients[i].rows);
      }
    });
  }

  void relu_conv(const ConvArrays& arrays, int stride, const py::array& bias) const {
    const simd::ReluConv op = conv(arrays, stride);
    require_writeable(arrays[2]);
    const float* biases = input<float>(bias, {op.n_filters});
    without_gil([&] { kernels_.relu_conv(op, biases); });
  }

  void relu_conv_backward(const ConvArrays& arrays, int stride,
                          const std::optional<py::array>& grad_images, const py::array& grad_weight,
                          const py::array& grad_output, const py::array& grad_bias) const {
    const simd::ReluConv op = conv(arrays, stride);
    const simd::ConvGradients gradients{
        grad_images ? output<float>(*grad_images, extents(arrays[0])) : nullptr,
        output<float>(grad_weight, extents(arrays[1])),
        input<float>(grad_output, extents(arrays[2])), output<float>(grad_bias, {op.n_filters})};
    without_gil([&] { kernels_.relu_conv_backward(op, gradients); });
  }

  void run_block(const BlockArguments& arguments, const py::array& visible,
                 const py::array& result) const {
    const simd::OneHeadBlock op = block(arguments);
    const auto* masks = reinterpret_cast<const std::uint8_t*>(
        input<bool>(visible, {op.n_windows, 1, op.n_wanted(), op.n_tokens}));
    float* outputs = output<float>(result, {op.n_windows, op.n_wanted(), op.width});
    without_gil([&] { kernels_.run_block(op, masks, {outputs, op.width}); });
  }

  void run_block_backward(const BlockArguments& arguments, const py::array& grad_output,
                          const py::array& grad_x, const LayerArrays& grad_layers) const {
    const simd::OneHeadBlock op = block(arguments);
    require_reached({op.n_reached, std::size_t(op.n_windows) * op.n_wanted()}, op.n_tokens);
    for (const py::array& array : grad_layers) require_writeable(array);
    const simd::BlockLayers gradients = layers(grad_layers, op.width, op.hidden_width);
    float* given = input<float>(grad_output, {op.n_windows, op.n_wanted(), op.width});
    float* found = output<float>(grad_x, {op.n_windows, op.n_tokens, op.width});
    without_gil(
        [&] { kernels_.run_block_backward(op, {given, op.width}, {found, op.width}, gradients); });
  }

 private:
  using Extents = std::vector<py::ssize_t>;

  struct AttentionBatch {
    AttentionBatch(const AttentionArrays& arrays, const py::array& weights,
                   const py::array& n_reached, float kept_scale)
        : count(extent(arrays[0], 0)) {
      const int n_queries = extent(arrays[0], 1), n_keys = extent(arrays[1], 1);
      const int n_heads = extent(arrays[0], 2), size = extent(arrays[0], 3);
      require_whole_vectors(size);
      const auto rows = [&](int index, int n_tokens) {
        return simd::Rows{input<float>(arrays[index], {count, n_tokens, n_heads, size}),
                          std::ptrdiff_t{n_heads} * size};
      };
      first = {{rows(0, n_queries), rows(1, n_keys), rows(2, n_keys), rows(3, n_queries)},
               n_queries,
               n_keys,
               n_heads,
               size,
               kept_scale,
               output<float>(weights, {count, n_heads, n_queries, simd::padded(n_keys)}),
               output<int>(n_reached, {count, n_queries})};
    }

    simd::WindowAttention operator[](py::ssize_t i) const {
      simd::WindowAttention window = first;
      const py::ssize_t query = i * first.n_queries, key = i * first.n_keys;
      window.rows = {first.rows.queries.from(query), first.rows.keys.from(key),
                     first.rows.values.from(key), first.rows.mixed.from(query)};
      window.weights += query * first.n_heads * simd::padded(first.n_keys);
      window.n_reached += query;
      return window;
    }

    py::ssize_t count;
    simd::WindowAttention first;
  };

  static void require(bool holds, const char* otherwise) {
    if (!holds) throw py::value_error(otherwise);
  }

  static void require_whole_vectors(int width) {
    require(width % simd::kMaxLanes == 0, "a width is not a multiple of 16");
  }

  static void require_reached(std::span<const int> counts, int n_keys) {
    require(std::ranges::all_of(counts, [&](int n) { return 0 < n && n <= n_keys; }),
            "n_reached is not what attend wrote");
  }

  static void require_writeable(const py::array& array) {
    require(array.writeable(), "an output is read-only");
  }

  static Extents extents(const py::array& array) {
    return {array.shape(), array.shape() + array.ndim()};
  }

  static int extent(const py::array& array, int axis) {
    const py::ssize_t size = array.shape(axis);
    require(0 < size && size < 1 << 30, "an array is empty or too long");
    return size;
  }

  template <typename T>
  static T* input(const py::array& array, const Extents& shape) {
    PerRow::require_shape(array, "an array", {}, shape);
    require(py::isinstance<py::array_t<T>>(array) && (array.flags() & kPlain) == kPlain,
            "an array has the wrong dtype or is not contiguous");
    return static_cast<T*>(const_cast<void*>(array.data()));
  }

  template <typename T>
  static T* output(const py::array& array, const Extents& shape) {
    require_writeable(array);
    return input<T>(array, shape);
  }

  static simd::Matrix matrix(const py::array& array, int n_rows, int width) {
    const bool transposed = !(array.flags() & py::array::c_style) || width == 1;
    if (transposed) std::swap(n_rows, width);
    require_whole_vectors(width);
    return {{input<float>(transposed ? py::array(array.attr("T")) : array, {n_rows, width}), width},
            transposed};
  }

  static simd::ReluConv conv(const ConvArrays& arrays, int stride) {
    const auto& [images, weight, result] = arrays;
    simd::ReluConv op{.n_images = extent(images, 0),
                      .height = extent(images, 1),
                      .width = extent(images, 2),
                      .channels = extent(images, 3),
                      .n_filters = extent(weight, 0),
                      .kernel = extent(weight, 1),
                      .stride = stride};
    require(stride > 0 && op.kernel <= std::min(op.height, op.width), "the kernel does not fit");
    op.images = input<float>(images, {op.n_images, op.height, op.width, op.channels});
    op.weight = input<float>(weight, {op.n_filters, op.kernel, op.kernel, op.channels});
    op.output = input<float>(
        result, {op.n_images, op.output_size(op.height), op.output_size(op.width), op.n_filters});
    require_whole_vectors(op.run());
    require_whole_vectors(op.n_filters);
    return op;
  }

  static simd::BlockLayers layers(const LayerArrays& arrays, py::ssize_t width,
                                  py::ssize_t hidden) {
    const auto layer = [&](int index, const Extents& shape) {
      return simd::Layer{input<float>(arrays[2 * index], shape),
                         input<float>(arrays[2 * index + 1], {shape[0]})};
    };
    return {layer(0, {width}), layer(1, {3 * width, width}), layer(2, {width, width}),
            layer(3, {width}), layer(4, {hidden, width}),    layer(5, {width, hidden})};
  }

  static simd::OneHeadBlock block(const BlockArguments& arguments) {
    const auto& [x, weights, saved, noise, last_dropped, kept_scale, eps, first_wanted] = arguments;
    const py::ssize_t n_windows = extent(x, 0), n_tokens = extent(x, 1), width = extent(x, 2);
    const py::ssize_t n_wanted = extent(saved[6], 1), hidden = extent(saved[6], 2);
    require_whole_vectors(width);
    require_whole_vectors(hidden);
    require(n_windows * n_tokens < 1 << 30, "an array is empty or too long");
    require(n_tokens % n_wanted == 0 && 0 <= first_wanted && first_wanted < n_tokens / n_wanted,
            "the wanted tokens are not evenly spaced");
    simd::OneHeadBlock op{.n_windows = int(n_windows),
                          .n_tokens = int(n_tokens),
                          .width = int(width),
                          .hidden_width = int(hidden),
                          .first_wanted = first_wanted,
                          .wanted_step = int(n_tokens / n_wanted),
                          .eps = eps,
                          .kept_scale = kept_scale,
                          .layers = layers(weights, width, hidden),
                          .x = {input<float>(x, {n_windows, n_tokens, width}), width}};
    const auto rows = [](const py::array& array, const Extents& shape) {
      return simd::Rows{output<float>(array, shape), shape.back()};
    };
    op.folded = rows(saved[0], {2, width, width});
    op.normed = rows(saved[1], {n_windows, n_tokens, width});
    op.values = rows(saved[2], {n_windows, n_tokens, width});
    op.queries = rows(saved[3], {n_windows, n_wanted, width});
    op.middle = rows(saved[4], {n_windows, n_wanted, width});
    op.mlp_normed = rows(saved[5], {n_windows, n_wanted, width});
    op.hidden = rows(saved[6], {n_windows, n_wanted, hidden});
    op.weights = output<float>(saved[7], {n_windows, 1, n_wanted, simd::padded(n_tokens)});
    op.n_reached = output<int>(saved[8], {n_windows, n_wanted});
    if (noise) {
      const py::ssize_t n_rows = n_windows * n_wanted;
      op.weight_dropout = {input<std::int16_t>((*noise)[0], {n_rows * n_tokens + simd::kMaxLanes}),
                           last_dropped};
      op.attention_dropout = {input<std::int16_t>((*noise)[1], {n_rows * width}), last_dropped};
      op.mlp_dropout = {input<std::int16_t>((*noise)[2], {n_rows * width}), last_dropped};
    }
    return op;
  }

  const simd::TrainingKernels& kernels_;
};

}  // namespace fastdt
