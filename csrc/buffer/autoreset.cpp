#include "buffer/autoreset.h"

#include <algorithm>
#include <cmath>

namespace fastdt::buffer {
namespace {

constexpr int64_t kExaminedEpisodes = 32;
constexpr int64_t kFewSteps = 3, kManySteps = 10, kFewEpisodes = 3;

// Whether any value differs by more than `factor` times its limit.
bool exceeds(const std::vector<float>& a, const std::vector<float>& b,
             const std::vector<float>& limits, float factor) {
  for (size_t i = 0; i < a.size(); ++i) {
    if (std::abs(a[i] - b[i]) > factor * limits[i]) return true;
  }
  return false;
}

}  // namespace

std::vector<float> SameStepDetector::values(const std::byte* frame) const {
  const auto read = [&](auto* first) {
    return std::vector<float>(first, first + layout_.frame_size);
  };
  return layout_.images ? read(reinterpret_cast<const uint8_t*>(frame))
                        : read(reinterpret_cast<const float*>(frame));
}

void SameStepDetector::episode_ended(int64_t env_id, std::span<const std::byte> frames) {
  if (examined_ == kExaminedEpisodes) return;
  const int64_t frame_bytes = layout_.frame_bytes();
  const int64_t earlier_steps = std::ssize(frames) / frame_bytes - 2;
  std::vector<float> last = values(frames.data()), largest(last.size());
  if (examined_++ == 0) start_ = last;
  for (int64_t step = 1; step <= earlier_steps; ++step) {
    std::vector<float> now = values(&frames[step * frame_bytes]);
    for (size_t i = 0; i < now.size(); ++i) {
      largest[i] = std::max(largest[i], std::abs(now[i] - last[i]));
    }
    last = std::move(now);
  }
  const std::vector<float> final = values(&frames[frames.size() - frame_bytes]);
  all_ended_at_start_ &= final == start_;
  endings_[env_id] = {
      final, largest, earlier_steps >= kManySteps && exceeds(last, final, largest, 3),
      earlier_steps >= kFewSteps && all_ended_at_start_ && exceeds(last, final, largest, 1)};
}

bool SameStepDetector::was_already_reset(int64_t env_id, const std::byte* frame) const {
  const auto found = endings_.find(env_id);
  if (found == endings_.end()) return false;
  const Ending& ending = found->second;
  const std::vector<float> next = values(frame);
  if (next == ending.final) return false;
  if (ending.jumped_to_start || (all_ended_at_start_ && examined_ >= kFewEpisodes)) return true;
  return ending.jumped && !exceeds(ending.final, next, ending.largest_change, 1.5f);
}

}  // namespace fastdt::buffer
