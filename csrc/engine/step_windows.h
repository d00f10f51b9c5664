// Calls a WindowEngine with a Decision Transformer's usual arrays: returns, states and actions.
#pragma once

#include <utility>

#include "engine/window_engine.h"

namespace fastdt {

// Which tokens' outputs a call returns.
struct OutputSelection {
  bool returns, actions;  // whether these are returned as well as the states
  bool newest_only;       // whether only the newest step's tokens are returned

  int per_step() const { return returns + 1 + actions; }
};

// The arrays are [n_rows][n_steps], and then the size of an item.
struct WindowBatch {
  int n_rows, n_steps;
  const float *returns, *states, *actions;
  const std::int64_t* timesteps;  // null if the model has no table for them
  const float* mask;              // 1 where a step is real, and 0 on padding; null: all are real
  OutputSelection selection;
  float* outputs;  // [n_rows][n_steps, or 1][selection.per_step()][n_outputs], zero on padding
};

class StepWindows {
 public:
  // The program's inputs are [action, return, state], and its tokens are in the same order.
  StepWindows(std::unique_ptr<const Program> program, int n_actions, int n_threads);

  // Returns false, with no outputs, for whatever the engine refuses, a timestep outside the table,
  // and a mask of other values.
  bool run(const WindowBatch& call);
  // The last call read no row of the timestep table outside [first, second).
  std::pair<std::int64_t, std::int64_t> timesteps_read() const { return timesteps_read_; }

  const int n_actions, state_size, per_step;
  WindowEngine engine;

 private:
  bool gather(const WindowBatch& call, int row, std::vector<GivenToken>& tokens);
  void write_outputs(const WindowBatch& call, int row) const;

  std::int64_t n_timesteps_ = 0;
  std::pair<std::int64_t, std::int64_t> timesteps_read_;
  std::vector<std::vector<GivenToken>> windows_;
};

}  // namespace fastdt
