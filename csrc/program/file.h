// The program file: all that a policy needs, for a program without Python.
// fastdt/interop/program_file.py writes it, and describes the format.
#pragma once

#include <array>
#include <cstdint>

#include "program/rules.h"

namespace fastdt {

struct ProgramFile {
  EpisodeRules rules;
  Bytes program;  // a view of the file's bytes, for read_program()
};

// Fletcher's two sums of the 32-bit words, modulo 2^64. They are a file's last 16 bytes, and cover
// all that comes before them. Any change to one or two words changes them.
using Checksum = std::array<std::uint64_t, 2>;
Checksum checksum_of(Bytes bytes);

// `bytes` must start at a multiple of four. A bad file throws std::invalid_argument.
ProgramFile read_program_file(Bytes bytes);

}  // namespace fastdt
