// Reads programs from their bytes. fastdt/compiler/binary.py describes the format.
//
// The bytes must start at an address that is a multiple of four. Anything malformed throws
// std::invalid_argument, so what these functions return is safe to run.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "program/program.h"

namespace fastdt {

using Bytes = std::span<const std::byte>;

// fastdt.compiler.program.TokenProgram
struct TokenProgram {
  std::unique_ptr<Program> blocks;
  std::span<const float> embeddings, positions;
  std::vector<simd::PackedWeights> heads;  // one for each dimension of a step
};

EpisodeRules read_rules(Bytes bytes);
std::unique_ptr<Program> read_program(Bytes bytes, const simd::Kernels& kernels, bool bfloat16);
TokenProgram read_token_program(Bytes bytes, const simd::Kernels& kernels, bool bfloat16);

// Overwrites the weights with those of a program that has the same ops. If its caches differ,
// changes nothing and returns false.
bool refill_program(Program& program, Bytes bytes, bool bfloat16);

}  // namespace fastdt
