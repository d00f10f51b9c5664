// SplitMix64, which unlike <random>'s distributions draws the same numbers on every platform.
#pragma once

#include <cstdint>

namespace fastdt::buffer {

class Random {
 public:
  static constexpr uint64_t kIncrement = 0x9e3779b97f4a7c15;

  // Mixed first, so that the streams of related seeds do not overlap.
  explicit Random(uint64_t seed) : state_(mix(seed + kIncrement)) {}

  uint64_t next() { return mix(state_ += kIncrement); }
  // Uniform on [0, bound), with a bias below bound / 2^64.
  int64_t below(int64_t bound) { return (static_cast<unsigned __int128>(next()) * bound) >> 64; }
  bool chance(double probability) { return (next() >> 11) * 0x1p-53 < probability; }

 private:
  static uint64_t mix(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
    return x ^ (x >> 31);
  }

  uint64_t state_;
};

}  // namespace fastdt::buffer
