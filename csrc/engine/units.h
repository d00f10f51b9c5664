// Converts between an environment's units and one model's.
#pragma once

#include <cstdint>
#include <random>
#include <span>
#include <variant>
#include <vector>

#include "program/rules.h"
#include "threads/relaxed.h"

namespace fastdt {

using Observation = std::variant<const float*, const double*, const std::uint8_t*>;

// All that a model is told at one step. It is in the environment's units, so it suits any model.
struct RawStep {
  std::int64_t timestep;
  int horizon;
  double target, return_to_go;
  double reward;              // NaN if none was given
  const double* last_action;  // [n_actions]; one-hot if it is discrete
  Observation observation;
};

class Units {
 public:
  explicit Units(EpisodeRules rules);

  const EpisodeRules& rules() const { return rules_; }

  // Writes [last action, return-to-go, state]. Returns whether all of them are usable().
  bool encode(const RawStep& step, float* inputs) const;
  // Adds 1 to the count of each channel that is implausible. Returns whether there was one.
  bool count_out_of_range(Observation observation, std::span<Relaxed<std::uint64_t>> counts) const;

  // These turn the head's outputs into an action, and write it to `fed_back` as the next step is to
  // see it. With a `generator` they sample, and otherwise take the likeliest action.
  // `distribution` has 2 * n_actions + 1 values. `choose` writes the masked logits and the action
  // as one-hot. `decode` writes a Gaussian's means, its deviations and the action's log-density,
  // which is NaN for any other head.
  void choose(const float* logits, const double* mask, std::mt19937_64* generator,
              std::int64_t* action, double* fed_back, float* distribution) const;
  void decode(const float* outputs, std::mt19937_64* generator, float* action, double* fed_back,
              float* distribution) const;
  // Returns the reward that the reward head predicts for `action`, and writes how that changes with
  // each of the action's values. Without such a head, all are 0.
  double predict_reward(const float* outputs, const double* action, double* slopes) const;

 private:
  // The columns of one of the observation's arrays.
  struct Part {
    int first, end;
    bool clips, uniform;  // uniform: one mean and one standard deviation serve a whole image
  };

  template <typename Value>
  bool encode_part(Part part, const Value* observation, float* state) const;
  float return_input(const RawStep& step) const;
  float horizon_input(const RawStep& step) const;

  EpisodeRules rules_;
  int observation_size_;
  std::vector<double> state_gain_;  // 1 / state_std
  std::vector<Part> parts_;
  std::vector<int> sensor_channels_;  // if their ranges are known
};

}  // namespace fastdt
