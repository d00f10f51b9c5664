#include "program/file.h"

#include <cstring>
#include <stdexcept>

namespace fastdt {

Checksum checksum_of(Bytes bytes) {
  std::uint64_t sum = 0, sum_of_sums = 0;
  for (std::size_t offset = 0; offset + 4 <= bytes.size(); offset += 4) {
    std::uint32_t word;
    std::memcpy(&word, &bytes[offset], sizeof word);
    sum_of_sums += sum += word;
  }
  return {sum, sum_of_sums};
}

ProgramFile read_program_file(Bytes bytes) {
  int version;
  Checksum stored;
  if (bytes.size() < sizeof kMagic || std::memcmp(bytes.data(), kMagic, sizeof kMagic) != 0) {
    throw std::invalid_argument(
        "it is not a program file, which `fastdt convert SOURCE policy.fastdt` writes");
  }
  const std::invalid_argument damaged("it is truncated or damaged");
  if (bytes.size() < sizeof kMagic + sizeof version + sizeof stored) throw damaged;
  std::memcpy(&version, &bytes[sizeof kMagic], sizeof version);
  if (version != kFormatVersion) {
    throw std::invalid_argument("it has format version " + std::to_string(version) +
                                ", and this fastdt reads version " +
                                std::to_string(kFormatVersion) + ": upgrade fastdt");
  }
  const Bytes contents = bytes.first(bytes.size() - sizeof stored);
  std::memcpy(&stored, &bytes[contents.size()], sizeof stored);
  if (checksum_of(contents) != stored) throw damaged;

  Stream in(contents);
  in.bytes();  // the specs, which only Python reads
  ProgramFile file{read_rules(in), in.bytes()};
  in.expect_end();
  return file;
}

}  // namespace fastdt
