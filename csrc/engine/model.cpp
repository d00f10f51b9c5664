#include "engine/model.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <utility>

namespace fastdt {

Model::Model(EpisodeRules rules, std::shared_ptr<Engine> engine, int num_envs)
    : units(std::move(rules)), engine(std::move(engine)), n_inputs_(units.rules().n_inputs()) {
  const std::size_t n = num_envs, n_outputs = units.rules().n_outputs();
  claim_memory(n * (4. * n_inputs_ + 4. * n_outputs + 32));
  env_ids_.resize(n);
  timesteps_.resize(n);
  inputs_.resize(n * n_inputs_);
  outputs_.resize(n * n_outputs);
  unreplayed_.resize(n);
}

bool Model::set_row(int row, std::int64_t env, const RawStep& step) {
  env_ids_[row] = env;
  timesteps_[row] = step.timestep;
  if (!units.encode(step, inputs(row))) return false;
  if (step.timestep == 0) std::fill_n(inputs(row), rules().n_actions, 0.f);  // there is no last one
  return true;
}

StepBatch Model::batch(int n_rows) {
  return {n_rows, env_ids_.data(), timesteps_.data(), inputs_.data(), outputs_.data()};
}

bool Model::warm_up() {
  const int n_rows = std::min<int>(env_ids_.size(), 8);
  std::iota(env_ids_.begin(), env_ids_.end(), 0);
  for (int timestep = 0; timestep < 3; ++timestep) {
    std::ranges::fill(timesteps_, timestep);
    engine->step(batch(n_rows));
  }
  engine->prepare();
  return std::ranges::all_of(outputs_, usable<float>);
}

int Model::replay(const History& history, History::Buffer& buffer) {
  const int num_envs = env_ids_.size();
  std::int64_t most = 0;
  for (int env = 0; env < num_envs; ++env) {
    const auto [first, end] = history.newest(env, rules().history_steps - 1);
    unreplayed_[env] = {std::max(first, unreplayed_[env].end), end};
    most = std::max(most, end - unreplayed_[env].first);
  }
  for (int round = 0; round < most; ++round) {
    int n_rows = 0;
    for (int env = 0; env < num_envs; ++env) {
      auto& [index, end] = unreplayed_[env];
      // A step that has been overwritten is too old to matter.
      const auto step = index < end ? history.read(env, index++, buffer) : std::nullopt;
      if (!step || set_row(n_rows++, env, *step)) continue;
      // The step was taken in other units, and can no longer be refused.
      for (float& input : std::span(inputs(n_rows - 1), n_inputs_)) {
        input = std::clamp(input, -kLargestInput, kLargestInput);
      }
    }
    if (n_rows > 0) engine->remember(batch(n_rows));
  }
  return most;
}

}  // namespace fastdt
