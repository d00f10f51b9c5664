#include "buffer/autoreset.h"

#include <algorithm>
#include <cmath>

namespace fastdt::buffer {
namespace {

constexpr int64_t kExaminedEpisodes = 32;
constexpr int64_t kFewSteps = 3, kManySteps = 10, kFewEpisodes = 3, kManyEpisodes = 12;

// The largest difference between two values, as a multiple of their `units`.
float relative_change(const std::vector<float>& a, const std::vector<float>& b,
                      const std::vector<float>& units) {
  float largest = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    if (a[i] != b[i])
      largest = std::max(largest, units[i] > 0 ? std::abs(a[i] - b[i]) / units[i] : INFINITY);
  }
  return largest;
}

}  // namespace

std::vector<float> SameStepDetector::values(const std::byte* frame) const {
  const auto* floats = reinterpret_cast<const float*>(frame);
  const int64_t n_floats = layout_.floats();
  std::vector<float> all(layout_.frame_size);
  if (n_floats > 0) std::copy_n(floats, n_floats, all.begin());
  std::copy_n(reinterpret_cast<const uint8_t*>(frame) + 4 * n_floats, layout_.frame_size - n_floats,
              all.begin() + n_floats);
  return all;
}

void SameStepDetector::episode_ended(int64_t env_id, std::span<const std::byte> frames) {
  if (seen_.examined == kExaminedEpisodes) return;
  const int64_t frame_bytes = layout_.frame_bytes();
  const int64_t earlier_steps = std::ssize(frames) / frame_bytes - 2;
  std::vector<float> last = values(frames.data()), largest(last.size());
  if (seen_.examined++ == 0) seen_.start = last;
  for (int64_t step = 1; step <= earlier_steps; ++step) {
    std::vector<float> now = values(&frames[step * frame_bytes]);
    for (size_t i = 0; i < now.size(); ++i) {
      largest[i] = std::max(largest[i], std::abs(now[i] - last[i]));
    }
    last = std::move(now);
  }
  const std::vector<float> final = values(&frames[frames.size() - frame_bytes]);
  seen_.all_ended_at_start &= final == seen_.start;
  const float change = relative_change(last, final, largest);
  seen_.endings[env_id] = {final, largest, change, earlier_steps >= kManySteps && change > 3,
                           earlier_steps >= kFewSteps && seen_.all_ended_at_start && change > 1};
}

void SameStepDetector::row_was_taken_as_reset(int64_t env_id, const std::byte* frame) {
  const auto found = seen_.endings.find(env_id);
  if (found == seen_.endings.end()) return;
  const Ending& ending = found->second;
  ++seen_.resets;
  seen_.small_resets += ending.last_change >
                        1.5f * relative_change(ending.final, values(frame), ending.largest_change);
}

bool SameStepDetector::was_already_reset(int64_t env_id, const std::byte* frame) const {
  const auto found = seen_.endings.find(env_id);
  if (found == seen_.endings.end()) return false;
  const Ending& ending = found->second;
  const std::vector<float> next = values(frame);
  if (seen_.resets >= kManyEpisodes && 4 * seen_.small_resets >= 3 * seen_.resets) return true;
  if (next == ending.final) return false;
  if (ending.jumped_to_start || (seen_.all_ended_at_start && seen_.examined >= kFewEpisodes))
    return true;
  return ending.jumped && relative_change(ending.final, next, ending.largest_change) <= 1.5f;
}

void SameStepDetector::restore(Evidence evidence) {
  for (const auto& [env_id, ending] : evidence.endings) {
    check_size("a final frame", ending.final.size(), layout_.frame_size);
    check_size("a frame's changes", ending.largest_change.size(), layout_.frame_size);
  }
  check_range("the number of examined episodes", evidence.examined, 0, kExaminedEpisodes);
  check_range("the number of resets", evidence.resets, 0, evidence.examined);
  check_range("the number of small resets", evidence.small_resets, 0, evidence.resets);
  seen_ = std::move(evidence);
}

}  // namespace fastdt::buffer
