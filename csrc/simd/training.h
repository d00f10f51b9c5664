// The kernels that training uses in place of PyTorch's. Tensors have no spare memory after them to
// read into, so every width is a multiple of kMaxLanes.
#pragma once

#include "simd/kernels.h"

namespace fastdt::simd {

// Stored row by row, or column by column if `transposed`.
struct Matrix {
  Rows stored;
  bool transposed;
};

// target [n_rows, width] = left [n_rows, depth] @ right [depth, width] + bias
struct MatrixProduct {
  Matrix left, right;
  Rows target;
  int n_rows, depth, width;
  const float* bias;  // may be null
  bool relu;
  bool sparse;         // skips the zeros of `left`
  Rows gate;           // if set, the target becomes zero wherever `gate` is zero
  bool accumulate;     // adds the product to the target
  float* column_sums;  // if set, each row of the result is added to it
};

// The queries, keys, values and output (`mixed`) of attention, or the gradients of these four. Each
// has the shape [tokens, heads * size].
struct AttentionRows {
  Rows queries, keys, values, mixed;
};

// Attention within one window, and what its forward pass leaves for the backward pass.
struct WindowAttention {
  AttentionRows rows;
  int n_queries, n_keys, n_heads, head_size;
  float kept_scale;  // what dropout multiplies by
  float* weights;    // [heads, queries, padded(keys)]: the softmax, negated where it was dropped
  int* n_reached;    // [queries]: one past the last key that this or an earlier query sees
};

// A weight is dropped unless its noise is above `last_dropped`.
struct Dropout {
  const std::int16_t* noise;  // [heads, queries, keys] and kMaxLanes more. Null: none is dropped
  int last_dropped;
};

struct Layer {
  float *weight, *bias;  // A matrix is [outputs, inputs].
};

// A block's parameters, or their gradients.
struct BlockLayers {
  Layer attention_norm, qkv, attention_out, mlp_norm, mlp_in, mlp_out;
};

// The block of the Decision Transformer paper's Gym models: layer norms first, one head, and a
// ReLU. Its query and key matrices fold into one, as do its value and output matrices.
struct OneHeadBlock {
  int n_windows, n_tokens, width, hidden_width;
  int first_wanted, wanted_step;  // the tokens that get an output. The step divides `n_tokens`.
  float eps, kept_scale;
  Dropout weight_dropout, attention_dropout, mlp_dropout;
  BlockLayers layers;
  Rows x;  // [windows * tokens, width]

  // What the forward pass leaves for the backward pass.
  Rows folded;                       // [2 * width, width]
  Rows normed, values;               // as `x`
  Rows queries, middle, mlp_normed;  // [windows * wanted, width]; `middle` is before the MLP's norm
  Rows hidden;                       // [windows * wanted, hidden_width]
  float* weights;                    // each window's, as in WindowAttention
  int* n_reached;

  int n_wanted() const { return n_tokens / wanted_step; }
  Rows wanted(Rows all) const { return {all[first_wanted], all.stride * wanted_step}; }
};

// A convolution with no padding, and the ReLU after it. Channels come last in every array.
struct ReluConv {
  float *images, *weight, *output;
  int n_images, height, width, channels;
  int n_filters, kernel, stride;

  int output_size(int size) const { return (size - kernel) / stride + 1; }
  int run() const { return kernel * channels; }  // the contiguous values in a row of a patch
  int patch_size() const { return kernel * run(); }
  std::ptrdiff_t line() const { return std::ptrdiff_t{width} * channels; }
  std::ptrdiff_t n_patches() const {
    return std::ptrdiff_t{n_images} * output_size(height) * output_size(width);
  }
};

// The gradient of `output` is read, and the other gradients are added to. `images` may be null.
struct ConvGradients {
  float *images, *weight, *output, *bias;
};

struct TrainingKernels {
  void (*multiply_matrices)(const MatrixProduct&);
  // `visible` is [queries, keys].
  void (*attend_window)(const WindowAttention&, const std::uint8_t* visible, Dropout);
  // Reads the gradient of `mixed`, and writes the others.
  void (*attend_window_backward)(const WindowAttention&, const AttentionRows& gradients);
  void (*relu_conv)(const ReluConv&, const float* bias);
  void (*relu_conv_backward)(const ReluConv&, const ConvGradients&);
  // `visible` is [windows, wanted, tokens].
  void (*run_block)(const OneHeadBlock&, const std::uint8_t* visible, Rows output);
  // Reads `grad_output`, and writes the other gradients.
  void (*run_block_backward)(const OneHeadBlock&, Rows grad_output, Rows grad_x,
                             const BlockLayers&);
};

}  // namespace fastdt::simd
