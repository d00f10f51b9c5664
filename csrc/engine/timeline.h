// Converts between an episode's timesteps and the positions of its tokens.
#pragma once

#include <algorithm>
#include <cstdint>

namespace fastdt {

// A position counts an episode's tokens. Step 0 begins after `reserved_steps` empty steps, so that
// the padding before it has positions too.
struct Timeline {
  int per_step, context, window_steps, reserved_steps;
  int n_action_tokens;
  bool padded, prefix;

  std::int64_t start(std::int64_t timestep) const { return (timestep + reserved_steps) * per_step; }
  std::int64_t timestep(std::int64_t position) const {
    return position / per_step - reserved_steps;
  }
  // The position after the token that the action is read from. The action's own are not known yet.
  std::int64_t end(std::int64_t timestep) const { return start(timestep + 1) - n_action_tokens; }

  // These give the first token of the window that ends at `timestep`. first_real() skips any
  // padding or prefix, and first() includes it.
  std::int64_t first_real(std::int64_t timestep) const {
    return start(std::max<std::int64_t>(0, timestep - context + 1));
  }
  std::int64_t first(std::int64_t timestep) const {
    if (prefix) return first_real(timestep) - (window_steps - context) * per_step;
    return padded ? start(timestep - window_steps + 1) : first_real(timestep);
  }
  // The first token that a step adds. That is the previous action, unless it is outside the window.
  std::int64_t first_new(std::int64_t timestep) const {
    return std::max(start(timestep) - n_action_tokens, first_real(timestep));
  }
};

}  // namespace fastdt
