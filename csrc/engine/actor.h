// A running policy, for Python and for C alike: episodes, their health, and the model that acts.
#pragma once

#include <atomic>
#include <memory>
#include <stdexcept>
#include <vector>

#include "engine/episodes.h"
#include "threads/busy_flag.h"

namespace fastdt {

struct SwapError : std::invalid_argument {
  using invalid_argument::invalid_argument;
};

class Actor {
 public:
  Actor(EpisodeRules rules, std::shared_ptr<Engine> engine, int num_envs, double deadline);

  // One thread at a time may call these. A second gets a BusyError. See EpisodeTracker.

  void act(const ActCall& call);
  void reset(int n_rows, const std::int64_t* env_ids, const double* targets,
             const double* horizons);
  void prepare();
  void warm_up();
  // Ends every episode, goes back to the rules' target and horizon, reseeds and clears the health.
  void restart(std::uint64_t seed);
  void reseed(std::uint64_t seed);
  std::string save();
  void restore(Bytes state);
  std::vector<float> distributions();  // of all environments, one after another
  std::vector<float> window(int env);
  bool missed_reward() const { return episodes_.missed_reward(); }

  // Any thread may use the rest.

  // Throws a SwapError unless a model with these rules can go on with the episodes exactly.
  void check_swap(const EpisodeRules& next) const;
  // Replays the episodes through the new engine on the calling thread, and hands it to the next
  // call. That call replays the steps taken meanwhile, and never waits for this thread.
  void swap(EpisodeRules next, std::shared_ptr<Engine> engine);

  int num_envs() const { return episodes_.num_envs(); }
  const EpisodeTracker::Episode& episode(int env) const { return episodes_.episode(env); }

  const EpisodeRules rules;  // the first model's, whose observations and actions all share
  Health health;

 private:
  Model& newest_model();

  EpisodeTracker episodes_;
  History::Buffer buffer_;
  BusyFlag busy_;

  // Only swap() makes and frees models. The acting thread tells it which one it is using.
  BusyFlag swapping_;
  std::vector<std::unique_ptr<Model>> models_;
  std::atomic<Model*> newest_, in_use_;
};

}  // namespace fastdt
