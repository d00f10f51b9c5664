// Running statistics of the steps added, and the normalisation that sampling applies.
#pragma once

#include <algorithm>
#include <cstring>

#include "buffer/episodes.h"

namespace fastdt::buffer {

struct Statistics {
  int64_t steps = 0;
  std::vector<double> mean, squared_deviations;  // [the floats of a frame]
  std::vector<float> action_low, action_high;    // [action]

  explicit Statistics(const Layout& layout);
  Statistics(const Layout& layout, const PackedEpisodes& episodes);
  void merge(const Statistics& other);
  void check(const Layout& layout) const;
};

// state = (observation - mean) / std, and returns-to-go are divided by `return_scale`.
struct Normalization {
  std::vector<float> mean, std;  // [observation]
  double return_scale = 1;

  // Images go to [0, 1]. A constant feature is only centred.
  static Normalization from(const Layout& layout, const Statistics& statistics);
  void check(const Layout& layout) const;
};

// A normalisation laid out for speed.
class Normalizer {
 public:
  explicit Normalizer(Normalization normalization);
  const Normalization& normalization() const { return normalization_; }

  // Converts consecutive values, of which the first is an observation's `column`.
  template <typename T>
  void apply(const T* __restrict values, int64_t count, int64_t column,
             float* __restrict target) const {
    for (column = uniform_ ? 0 : column; count > 0; column = 0) {
      const int64_t n = std::min<int64_t>(count, std::ssize(mean_) - column);
      const float* __restrict mean = mean_.data() + column;
      const float* __restrict scale = scale_.data() + column;
      if (std::is_same_v<T, float> && n >= kLanes) {
        // The last vector overlaps the one before: a scalar tail would cost as much as a short row.
        for (int64_t i = 0; i < n - kLanes; i += kLanes)
          convert_lanes(values + i, mean + i, scale + i, target + i);
        const int64_t i = n - kLanes;
        convert_lanes(values + i, mean + i, scale + i, target + i);
      } else {
        for (int64_t i = 0; i < n; ++i) target[i] = (values[i] - mean[i]) * scale[i];
      }
      values += n, target += n, count -= n;
    }
  }

 private:
  static constexpr int64_t kLanes = 8;

  static void convert_lanes(const void* values, const float* mean, const float* scale,
                            float* target) {
    typedef float Lanes __attribute__((vector_size(4 * kLanes)));
    Lanes x, shift, factor;
    std::memcpy(&x, values, sizeof x);
    std::memcpy(&shift, mean, sizeof x);
    std::memcpy(&factor, scale, sizeof x);
    x = (x - shift) * factor;
    std::memcpy(target, &x, sizeof x);
  }

  Normalization normalization_;
  bool uniform_;  // every column is treated alike, as pixels usually are
  // These are repeated, or shortened if uniform, to a length that makes a long loop but still fits
  // the L1 cache.
  std::vector<float> mean_, scale_;
};

}  // namespace fastdt::buffer
