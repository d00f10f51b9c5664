// Rewards, returns-to-go and endings under a hindsight goal. The ring itself is only read.
#pragma once

#include "buffer/draw.h"

namespace fastdt::buffer {

// Relabelled steps that await the caller's reward function. They are copies, so the function
// can run with the buffer unlocked.
struct PendingRewards {
  // A window's steps, then the rest of its episode as far as returns-to-go need it.
  struct Tail {
    int64_t slot, window_steps, steps;
  };
  std::vector<Tail> tails;
  std::vector<float> achieved, desired;  // [the steps of all tails, goal]
  int64_t steps = 0, slots = 0;
  double discount = 1, return_factor = 1;

  // Writes one reward for each step into the batch, with returns-to-go if it has them.
  void finish(std::span<const float> rewards, const Batch& batch) const;
};

class Relabeller {
 public:
  Relabeller(const Ring& ring, const Request& request, double return_factor);

  const float* goal(const Window& window) const { return achieved(*window.episode, window.goal); }
  // If reaching the goal ends an episode, cuts the window where that first happens.
  void end_at_goal(Window& window) const;
  // Recomputes the rewards of the window that begins at `slot`, or leaves them pending.
  void write_rewards(const Window& window, int64_t slot, const Batch& batch);
  PendingRewards take_pending() { return std::move(pending_); }

 private:
  const float* observation(const Episode& episode, int64_t step) const {
    return reinterpret_cast<const float*>(ring_.frame(episode, step));
  }
  const float* achieved(const Episode& episode, int64_t step) const {
    return observation(episode, step) + achieved_offset_;
  }
  // Calls `visit(achieved goal after the step)` from the window's first step until it says stop.
  template <typename Visit>
  void for_each_outcome(const Window& window, Visit visit) const;
  double squared_distance(const float* a, const float* b) const;
  bool reached(const float* a, const float* b) const;

  const Ring& ring_;
  const Hindsight hindsight_;
  const bool transitions_;
  int64_t achieved_offset_, desired_offset_;  // among a frame's floats
  PendingRewards pending_;
  std::vector<float> rewards_;
};

}  // namespace fastdt::buffer
