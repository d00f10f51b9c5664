// The interface through which an Actor runs any engine.
#pragma once

#include <cmath>
#include <cstdint>
#include <span>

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
  const std::int64_t* timesteps;  // 0 begins an episode; in step(), others follow the last
  const float* inputs;            // [n_rows][last action, return-to-go, state]
  float* outputs;                 // [n_rows][n_outputs], the head's raw values
};

class Engine {
 public:
  virtual ~Engine() = default;
  // A step whose result was refused may be given again, with other inputs. Returns false if the
  // step had to do, or to wait for, what prepare() does.
  virtual bool step(const StepBatch& steps) = 0;
  // A step whose outputs are not wanted. It may follow any timestep. The outputs are right again
  // once every step that they depend on has been given, in order.
  virtual void remember(const StepBatch& steps) { step(steps); }
  // Computes now the part of the next step that does not depend on its inputs.
  virtual void prepare() = 0;
  // Says that another engine is about to take over. Any thread may call it.
  virtual void retire() {}
  // An LSTM's state after this step, if the engine can show it.
  virtual std::span<float> recurrent_state(std::int64_t env, std::int64_t timestep) { return {}; }
};

}  // namespace fastdt
