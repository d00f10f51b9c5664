// Episode bookkeeping for every engine: input checks, return-to-go, timestep, horizon and history.
// It is all in the environment's units, so the model can change in the middle of an episode.
#pragma once

#include <cstdint>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "engine/health.h"
#include "engine/history.h"
#include "engine/model.h"

namespace fastdt {

// The arguments of one `act`, in the environment's units. Null means not given.
struct ActCall {
  int n_rows;
  std::optional<Observation> observations;  // none if the frames were dropped
  const std::int64_t* env_ids;              // null: every environment, in order
  const double* rewards;
  const double* first;
  const double* executed;     // [n_rows][action size]
  const double* action_mask;  // [n_rows][n_actions]: 1 for each choice that is legal
  float* actions;             // The result, [n_rows][action size], is here if it is continuous,
  std::int64_t* choices;      // and here if it is discrete.
  bool greedy;                // take the likeliest action, even if the rules say to sample
};

// Bad input throws std::invalid_argument before any episode has changed.
class EpisodeTracker {
 public:
  // Any thread may read one.
  struct Episode {
    Relaxed<std::int64_t> timestep;
    Relaxed<double> target;        // NaN until there is one
    Relaxed<double> return_to_go;  // as the model last saw it
  };

  // `rules` must outlive it. Every model that it is given must have their observations and actions.
  EpisodeTracker(const EpisodeRules& rules, int num_envs);

  void act(const ActCall& call, Model& model, Health& health);
  // If `targets` or `horizons` is null, each environment keeps its own.
  void reset(const Model& model, int n_rows, const std::int64_t* env_ids, const double* targets,
             const double* horizons);
  // Ends every episode, and goes back to the rules' target and horizon.
  void restart();
  // Gives each environment its own stream of random numbers. Episodes go on.
  void reseed(std::uint64_t seed);

  // All of the state as bytes, for this build only. `restore` needs a new tracker and a new model.
  std::string save(Model& model);
  void restore(Bytes state, Model& model);

  int num_envs() const { return envs_.size(); }
  const Episode& episode(int env) const { return envs_[env]; }
  const History& history() const { return history_; }
  // What the environment's last action was drawn from: see Units::choose.
  std::span<float> distribution(int env) {
    return std::span(distributions_).subspan(env * (2 * n_actions_ + 1), 2 * n_actions_ + 1);
  }
  // The inputs of the steps that the last action depended on, oldest first: [steps][n_inputs].
  std::vector<float> window(int env, const Model& model);
  // Whether any step after an episode's first has come without a reward.
  bool missed_reward() const { return missed_reward_; }

 private:
  struct Env : Episode {
    double return_left = 0;  // the target minus all rewards, even if the model's are delayed
    double predicted_reward = 0;
    int horizon = 0;
    std::uint64_t last_selected = 0;
  };

  void select(int n_rows, const std::int64_t* env_ids);
  void stage(const ActCall& call, int row, Model& model);
  void stage_action(const ActCall& call, int row, double* action) const;
  void check_mask(const double* mask, int row) const;
  void check_choices(Observation observation, int row) const;
  double predicted_reward(int row, const double* action) const;
  Observation observation_of(const ActCall& call, int row);
  void commit(const ActCall& call, int row, const Model& model, Health& health);
  template <typename Archive>
  void transfer(Archive& archive, Model& model);
  [[noreturn]] void refuse(int row, const std::string& problem) const;
  [[noreturn]] void refuse_unusable(int row, const float* inputs) const;

  const EpisodeRules& rules_;
  const std::size_t n_actions_, observation_size_;
  History history_;
  History::Buffer buffer_;
  std::vector<Env> envs_;
  std::vector<double> last_actions_, reward_slopes_;  // [num_envs][n_actions]
  std::vector<float> distributions_;
  std::vector<std::mt19937_64> generators_;
  std::uint64_t n_selections_ = 0;
  bool missed_reward_ = false;

  // These hold one entry for each row of the call in progress.
  std::vector<std::int64_t> env_ids_;
  std::vector<RawStep> steps_;
  std::vector<double> staged_actions_;
};

}  // namespace fastdt
