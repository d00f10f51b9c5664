// Episode bookkeeping for every engine: input checks, units, return-to-go, timestep, horizon and
// sampling.
#pragma once

#include <cstdint>
#include <limits>
#include <random>
#include <string>
#include <variant>
#include <vector>

#include "engine/engine.h"
#include "program/rules.h"

namespace fastdt {

// The arguments of one `act`, in the environment's units. Null means not given.
struct ActCall {
  int n_rows;
  std::variant<const float*, const double*, const std::uint8_t*> observations;
  const std::int64_t* env_ids;  // null: every environment, in order
  const double* rewards;
  const double* first;
  const double* executed;  // [n_rows][n_actions, or 1 if discrete]
  float* actions;          // the result: this [n_rows][n_actions] if continuous,
  std::int64_t* choices;   // and this [n_rows] if discrete
};

// Bad input throws std::invalid_argument before any episode has changed.
class EpisodeTracker {
 public:
  EpisodeTracker(EpisodeRules rules, int num_envs);

  void act(const ActCall& call, Engine& engine);
  // If `targets` or `horizons` is null, each environment keeps its own.
  void reset(int n_rows, const std::int64_t* env_ids, const double* targets,
             const double* horizons = nullptr);
  // Forgets every episode, target and horizon, and reseeds.
  void restart(std::uint64_t seed);
  // Gives each environment its own stream of random numbers. Episodes go on.
  void reseed(std::uint64_t seed);

  const EpisodeRules& rules() const { return rules_; }
  int num_envs() const { return envs_.size(); }
  // Whether any step after an episode's first has come without a reward.
  bool missed_reward() const { return missed_reward_; }

 private:
  struct Env {
    std::int64_t timestep = 0;
    double target = std::numeric_limits<double>::quiet_NaN();  // until there is one
    double return_to_go = 0;
    int horizon = 0;
    std::uint64_t last_selected = 0;
  };

  void select(int n_rows, const std::int64_t* env_ids);
  double predicted_reward(int row, const float* action) const;
  void stage_return(const ActCall& call, int row, const float* action, float* token);
  void stage_action(const ActCall& call, int row, float* action) const;
  template <typename Value>
  void stage_state(const Value* observation, int row, float* state) const;
  float horizon_input(int row) const;
  void choose(const ActCall& call, int row);
  [[noreturn]] void refuse(int row, const std::string& problem) const;

  EpisodeRules rules_;
  int observation_size_, n_inputs_;
  std::vector<double> state_gain_;  // 1 / state_std
  bool clips_states_;
  std::vector<Env> envs_;
  std::vector<float> last_actions_;    // [num_envs][n_actions], in model units
  std::vector<float> reward_outputs_;  // [num_envs][n_reward_outputs], from the last step
  std::vector<std::mt19937_64> generators_;
  std::uint64_t n_selections_ = 0;
  bool missed_reward_ = false;

  // These hold one entry for each row of the call in progress.
  std::vector<std::int64_t> env_ids_, timesteps_;
  std::vector<double> returns_to_go_, horizons_;
  std::vector<float> inputs_, outputs_;
};

}  // namespace fastdt
