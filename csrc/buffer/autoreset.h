// Whether environments reset in the call after an episode's end, or in the call that ends it.
#pragma once

#include <map>

#include "buffer/episodes.h"

namespace fastdt::buffer {

// Gymnasium's terms. `kUnstated` is taken as `kNextStep` unless the observations contradict it.
enum class Autoreset { kNextStep, kSameStep, kUnstated };

// Finds same-step resets among the first episodes by where their observations jump. A next-step
// reset jumps after the last step's observation, and a same-step reset jumps to it.
class SameStepDetector {
 public:
  struct Ending {
    std::vector<float> final;
    std::vector<float> largest_change;  // each value's largest change in any earlier step
    float last_change;     // the last step's largest change, relative to `largest_change`
    bool jumped;           // the last step moved much further than any of many earlier steps
    bool jumped_to_start;  // it moved further than they did, and exactly to `start`
  };

  struct Evidence {
    std::map<int64_t, Ending> endings;
    std::vector<float> start;  // the first observation of the first episode that ended
    int64_t examined = 0;
    // A reset is small if it changed the observation less than the step before it did.
    int64_t resets = 0, small_resets = 0;
    bool all_ended_at_start = true;
  };

  explicit SameStepDetector(const Layout& layout) : layout_(layout) {}

  // `frames` has the newest frame of each of the episode's observations, the final one included.
  void episode_ended(int64_t env_id, std::span<const std::byte> frames);
  // `frame` is from the environment's first row after `episode_ended`.
  bool was_already_reset(int64_t env_id, const std::byte* frame) const;
  void row_was_taken_as_reset(int64_t env_id, const std::byte* frame);
  void episode_began(int64_t env_id) { seen_.endings.erase(env_id); }

  const Evidence& evidence() const { return seen_; }
  void restore(Evidence evidence);

 private:
  std::vector<float> values(const std::byte* frame) const;

  Layout layout_;
  Evidence seen_;
};

}  // namespace fastdt::buffer
