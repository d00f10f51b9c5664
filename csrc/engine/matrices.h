// The matrices that a program's stages work on.
#pragma once

#include <algorithm>

#include "engine/runner.h"

namespace fastdt {

// How many steps are encoded at once, at most.
inline int largest_group(const Program& program) {
  constexpr int kEncodeFloats = 1 << 19;  // images and their feature maps are large
  return std::clamp(kEncodeFloats / program.encode.width, 1,
                    kPassRows / std::max(3, program.tokens_per_step()));
}

class Matrices {
 public:
  Matrices(const Program& program, int encode_rows, int token_rows, int final_rows)
      : arena_([&] {
          const double floats = double(encode_rows) * (program.encode.width + 32) +
                                double(token_rows) * (program.token.width + 32) +
                                double(final_rows) * (program.final.width + 32) + 128;
          require_memory(floats * sizeof(float));
          return floats * sizeof(float);
        }()),
        encode(matrix(encode_rows, program.encode)),
        tokens(matrix(token_rows, program.token)),
        final(matrix(final_rows, program.final)) {}

 private:
  simd::Rows matrix(int n_rows, const Stage& stage) {
    const std::ptrdiff_t stride = staggered_stride(stage.width);
    return {arena_.take(n_rows * stride), stride};
  }

  Arena arena_;

 public:
  const simd::Rows encode, tokens, final;  // `tokens` serves the token and window stages
};

}  // namespace fastdt
