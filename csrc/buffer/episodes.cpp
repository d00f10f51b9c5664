#include "buffer/episodes.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "buffer/hardware.h"

namespace fastdt::buffer {
namespace {

// The index of the first value that fails, or -1. The first loop has no exit, so it vectorises.
template <typename T, typename Test>
int64_t find_failure(std::span<const T> values, Test passes) {
  const bool any_failed = vectorized([&] {
    int32_t failed = 0;
    for (const T value : values) failed |= passes(value) ? 0 : -1;
    return failed != 0;
  });
  if (!any_failed) return -1;
  const auto found = std::ranges::find_if_not(values, passes);
  return found == values.end() ? -1 : found - values.begin();
}

// `layout` is given if the values are the floats of its frames.
BadValue find_beyond(std::span<const float> values, int64_t columns, float limit,
                     const Layout* layout = nullptr) {
  const int64_t index = find_failure(values, [=](float x) { return std::abs(x) <= limit; });
  if (index < 0) return {};
  std::string what = std::isnan(values[index]) ? "a NaN" : "an infinite or too large value";
  const int64_t column = layout ? layout->column_of_float(index % columns) : index % columns;
  if (columns > 1) what += " in column " + std::to_string(column);
  return {index / columns, what};
}

constexpr float kMaxFloat = std::numeric_limits<float>::max();

}  // namespace

void Layout::check() const {
  check_range("a frame's size", frame_size, 1, kMaxValues);
  check_range("frame_stack", frame_stack, 1, images ? kMaxValues / frame_size : 1);
  check_range("an action's size", action_size, 1, kMaxValues);
  if (discrete()) check_size("choices", choices.size(), action_size);
  int64_t end = 0;
  for (const Columns& run : pixels) {
    check_range("an image's first column", run.first, end, images ? -1 : frame_size);
    check_range("an image's size", run.count, 1, frame_size - run.first);
    end = run.first + run.count;
  }
}

std::span<const float> floats_of(const Layout& layout, std::span<const std::byte> frames,
                                 std::vector<float>& spare) {
  if (layout.images) return {};
  const std::span<const float> all = view_as<float>(frames);
  if (layout.pixels.empty()) return all;
  const int64_t count = layout.floats(), stride = layout.frame_bytes() / 4;
  for (int64_t i = 0; i < std::ssize(all); i += stride) append(spare, &all[i], count);
  return spare;
}

BadValue find_bad_frame(const Layout& layout, std::span<const std::byte> frames) {
  std::vector<float> spare;
  return find_beyond(floats_of(layout, frames, spare), layout.floats(), kMaxFloat, &layout);
}

BadValue find_bad_action(const Layout& layout, std::span<const std::byte> actions) {
  const int64_t columns = layout.action_size;
  if (!layout.discrete()) return find_beyond(view_as<float>(actions), columns, kMaxFloat);
  const std::span<const int32_t> values = view_as<int32_t>(actions);
  for (int64_t row = 0, rows = std::ssize(values) / columns; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) {
      const auto [lowest, highest] = layout.choices[column];
      const int32_t value = values[row * columns + column];
      if (value >= lowest && value <= highest) continue;
      const std::string place = columns > 1 ? " in column " + std::to_string(column) : "";
      return {row, "a discrete action" + place + " that is not a whole number from " +
                       std::to_string(lowest) + " to " + std::to_string(highest) +
                       ". For continuous actions, pass discrete=False"};
    }
  }
  return {};
}

BadValue find_bad_reward(std::span<const float> rewards) {
  return find_beyond(rewards, 1, kMaxReward);
}

int64_t check_table(const Layout& layout, const PackedEpisodes& episodes, int64_t capacity,
                    int64_t first_number) {
  const int64_t count = std::ssize(episodes.lengths);
  check_size("flags", episodes.flags.size(), count);
  check_size("edges", episodes.edges.size(), count * layout.observation_bytes());
  int64_t steps = 0;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t length = episodes.lengths[i];
    if (length < 1) refuse("episode ", first_number + i, " has no steps");
    if (length > capacity) {
      refuse("episode ", first_number + i, " has ", length, " steps, but the capacity is ",
             capacity);
    }
    check_range("an episode's flags", episodes.flags[i], 0, kTerminated | kHasFinal);
    steps += length;
    check_range("the number of steps", steps, 1, kMaxSteps);
  }
  return steps;
}

void check_episodes(const Layout& layout, const PackedEpisodes& episodes, int64_t capacity,
                    int64_t first_number) {
  const int64_t steps = check_table(layout, episodes, capacity, first_number);
  check_size("frames", episodes.frames.size(), steps * layout.frame_bytes());
  check_size("actions", episodes.actions.size(), steps * layout.action_bytes());
  check_size("rewards", episodes.rewards.size(), steps);

  const auto report = [&](const char* array, const BadValue& bad) {
    if (!bad) return;
    int64_t episode = 0, step = bad.row;
    while (step >= episodes.lengths[episode]) step -= episodes.lengths[episode++];
    refuse(array, " of episode ", first_number + episode, ": step ", step, " has ",
           bad.description);
  };
  report("observations", find_bad_frame(layout, episodes.frames));
  report("actions", find_bad_action(layout, episodes.actions));
  report("rewards", find_bad_reward(episodes.rewards));
  if (const BadValue bad = find_bad_frame(layout, episodes.edges)) {
    refuse("observations of episode ", first_number + bad.row, ": the final one has ",
           bad.description);
  }
}

}  // namespace fastdt::buffer
