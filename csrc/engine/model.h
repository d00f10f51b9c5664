// One loaded model: its units, its engine, and the batch of steps that passes between the two.
#pragma once

#include <memory>
#include <vector>

#include "engine/engine.h"
#include "engine/history.h"
#include "engine/units.h"

namespace fastdt {

class Model {
 public:
  Model(EpisodeRules rules, std::shared_ptr<Engine> engine, int num_envs);

  const EpisodeRules& rules() const { return units.rules(); }

  // Fills a row of the batch. Returns whether its inputs are usable().
  bool set_row(int row, std::int64_t env, const RawStep& step);
  StepBatch batch(int n_rows);
  float* inputs(int row) { return &inputs_[std::size_t(row) * n_inputs_]; }
  const float* outputs(int row) const { return &outputs_[std::size_t(row) * rules().n_outputs()]; }

  // Runs the code of a step, so that the first real one is no slower than the rest. It must come
  // before any other use. Returns whether the outputs for average inputs are usable().
  bool warm_up();
  // Gives the engine the steps of `history` that its next outputs depend on, and that no earlier
  // call has given it. Returns the largest number of them in any environment.
  int replay(const History& history, History::Buffer& buffer);

  const Units units;
  const std::shared_ptr<Engine> engine;

 private:
  const int n_inputs_;
  std::vector<std::int64_t> env_ids_, timesteps_;
  std::vector<float> inputs_, outputs_;
  std::vector<History::Range> unreplayed_;  // by environment
};

}  // namespace fastdt
