#include "buffer/statistics.h"

#include <cmath>
#include <limits>

#include "buffer/hardware.h"

namespace fastdt::buffer {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
// A feature counts as constant if its standard deviation is below this.
constexpr double kConstantBelow = 1e-6;
constexpr int64_t kTileValues = 512;

// Returns the number of values in enough whole rows to make a loop that vectorises well.
int64_t tile_size(int64_t columns) { return (kTileValues + columns - 1) / columns * columns; }

// Deviations are taken from the first row, so a large offset costs no precision.
void measure_moments(std::span<const float> values, Statistics& statistics) {
  const int64_t columns = std::ssize(statistics.mean), size = std::ssize(values);
  const int64_t tile = std::min(tile_size(columns), size);
  std::vector<double> origin(tile), sums(tile), squares(tile);
  for (int64_t i = 0; i < tile; ++i) origin[i] = values[i % columns];

  const auto accumulate = [&]<int kTiles>(const float* first, int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
      double sum = 0, square = 0;
      for (int k = 0; k < kTiles; ++k) {
        const double deviation = first[k * tile + i] - origin[i];
        sum += deviation, square += deviation * deviation;
      }
      sums[i] += sum, squares[i] += square;
    }
  };
  int64_t done = 0;
  for (; done + 4 * tile <= size; done += 4 * tile) accumulate.operator()<4>(&values[done], tile);
  for (; done < size; done += tile) {
    accumulate.operator()<1>(&values[done], std::min(tile, size - done));
  }

  for (int64_t column = 0; column < columns; ++column) {
    double sum = 0, square = 0;
    for (int64_t i = column; i < tile; i += columns) sum += sums[i], square += squares[i];
    statistics.mean[column] = origin[column] + sum / statistics.steps;
    statistics.squared_deviations[column] = std::max(0.0, square - sum * sum / statistics.steps);
  }
}

template <typename T>
void measure_range(std::span<const T> values, Statistics& statistics) {
  const int64_t columns = std::ssize(statistics.action_low), size = std::ssize(values);
  const int64_t tile = std::min(tile_size(columns), size);
  std::vector<float> low(tile, kInfinity), high(tile, -kInfinity);
  for (int64_t done = 0; done < size; done += tile) {
    for (int64_t i = 0, n = std::min(tile, size - done); i < n; ++i) {
      const float value = values[done + i], lowest = low[i], highest = high[i];
      low[i] = value < lowest ? value : lowest;
      high[i] = value > highest ? value : highest;
    }
  }
  for (int64_t i = 0; i < tile; ++i) {
    statistics.action_low[i % columns] = std::min(statistics.action_low[i % columns], low[i]);
    statistics.action_high[i % columns] = std::max(statistics.action_high[i % columns], high[i]);
  }
}

}  // namespace

Statistics::Statistics(const Layout& layout)
    : mean(layout.floats()),
      squared_deviations(mean),
      action_low(layout.action_size, kInfinity),
      action_high(layout.action_size, -kInfinity) {}

Statistics::Statistics(const Layout& layout, const PackedEpisodes& episodes) : Statistics(layout) {
  steps = std::ssize(episodes.rewards);
  if (steps == 0) return;
  std::vector<float> spare;
  const std::span<const float> floats = floats_of(layout, episodes.frames, spare);
  vectorized([&] {
    if (!floats.empty()) measure_moments(floats, *this);
    if (layout.discrete()) {
      measure_range(view_as<int32_t>(episodes.actions), *this);
    } else {
      measure_range(view_as<float>(episodes.actions), *this);
    }
  });
}

// Chan, Golub and LeVeque's update for the moments of a union.
void Statistics::merge(const Statistics& other) {
  if (other.steps == 0) return;
  const double share = static_cast<double>(other.steps) / (steps + other.steps);
  for (size_t i = 0; i < mean.size(); ++i) {
    const double gap = other.mean[i] - mean[i];
    mean[i] += gap * share;
    squared_deviations[i] += other.squared_deviations[i] + gap * gap * steps * share;
  }
  for (size_t i = 0; i < action_low.size(); ++i) {
    action_low[i] = std::min(action_low[i], other.action_low[i]);
    action_high[i] = std::max(action_high[i], other.action_high[i]);
  }
  steps += other.steps;
}

void Statistics::check(const Layout& layout) const {
  const int64_t columns = layout.floats();
  check_range("the number of steps seen", steps, 0, int64_t{1} << 62);
  check_size("mean", mean.size(), columns);
  check_size("squared_deviations", squared_deviations.size(), columns);
  check_size("action_low", action_low.size(), layout.action_size);
  check_size("action_high", action_high.size(), layout.action_size);
  for (int64_t i = 0; i < columns; ++i) {
    if (!std::isfinite(mean[i] + squared_deviations[i])) refuse("the statistics are not finite");
  }
}

Normalization Normalization::from(const Layout& layout, const Statistics& statistics) {
  Normalization result{std::vector<float>(layout.observation_size(), 0),
                       std::vector<float>(layout.observation_size(), layout.images ? 255 : 1)};
  for (const Columns& run : layout.pixels) std::fill_n(&result.std[run.first], run.count, 255);
  for (size_t i = 0; i < statistics.mean.size() && statistics.steps > 0; ++i) {
    const int64_t column = layout.column_of_float(i);
    const double deviation = std::sqrt(statistics.squared_deviations[i] / statistics.steps);
    result.mean[column] = static_cast<float>(statistics.mean[i]);
    if (deviation >= kConstantBelow) result.std[column] = static_cast<float>(deviation);
  }
  return result;
}

void Normalization::check(const Layout& layout) const {
  check_size("state_mean", mean.size(), layout.observation_size());
  check_size("state_std", std.size(), layout.observation_size());
  const auto is_divisor = [](float value) { return std::isnormal(value) && value > 0; };
  if (!std::ranges::all_of(mean, [](float value) { return std::isfinite(value); })) {
    refuse("state_mean must be finite");
  }
  if (!std::ranges::all_of(std, is_divisor)) refuse("state_std must be positive and finite");
  if (!is_divisor(return_scale)) refuse("return_scale must be positive and finite");
}

Normalizer::Normalizer(Normalization normalization) : normalization_(std::move(normalization)) {
  const auto is_uniform = [](const std::vector<float>& values) {
    return std::equal(values.begin() + 1, values.end(), values.begin());
  };
  uniform_ = is_uniform(normalization_.mean) && is_uniform(normalization_.std);
  const int64_t columns = uniform_ ? 1 : std::ssize(normalization_.mean);
  mean_.resize(tile_size(columns)), scale_.resize(tile_size(columns));
  for (int64_t i = 0; i < columns; ++i) {
    mean_[i] = normalization_.mean[i], scale_[i] = 1 / normalization_.std[i];
  }
  for (size_t i = columns; i < mean_.size(); ++i) {
    mean_[i] = mean_[i - columns], scale_[i] = scale_[i - columns];
  }
}

}  // namespace fastdt::buffer
