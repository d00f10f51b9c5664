// Reads programs from their bytes. fastdt/compiler/binary.py describes the format.
//
// The bytes must start at an address that is a multiple of four. Anything malformed throws
// std::invalid_argument, so what these functions return is safe to run.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "program/program.h"
#include "program/stream.h"

namespace fastdt {

// fastdt.compiler.program.TokenProgram
struct TokenProgram {
  std::unique_ptr<Program> blocks;
  std::span<const float> embeddings, positions;
  std::vector<simd::PackedWeights> heads;  // one for each dimension of a step
};

std::unique_ptr<Program> read_program(Bytes bytes, const simd::Kernels& kernels,
                                      Precision precision);
TokenProgram read_token_program(Bytes bytes, const simd::Kernels& kernels, Precision precision);

// Overwrites the weights with those of a program that has the same ops. If its caches differ,
// changes nothing and returns false.
bool refill_program(Program& program, Bytes bytes);

}  // namespace fastdt
