// The interface through which EpisodeTracker runs any engine.
#pragma once

#include <cmath>
#include <cstdint>

namespace fastdt {

// Beyond this, squaring an activation could overflow float32.
inline constexpr float kLargestInput = 1e12f;

template <typename Real>
bool usable(Real value) {
  return std::abs(value) <= kLargestInput;  // false for NaN
}

// One step of some environments, in model units. No environment appears twice.
struct StepBatch {
  int n_rows;
  const std::int64_t* env_ids;
  const std::int64_t* timesteps;  // 0 begins an episode; any other follows the one before it
  const float* inputs;            // [n_rows][last action, return-to-go, state]
  float* outputs;                 // [n_rows][n_outputs], the head's raw values
};

class Engine {
 public:
  virtual ~Engine() = default;
  // A step whose result was refused may be given again, with other inputs.
  virtual void step(const StepBatch& steps) = 0;
  // Computes now the part of the next step that does not depend on its inputs.
  virtual void prepare() = 0;
};

}  // namespace fastdt
