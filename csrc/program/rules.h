// How an environment's units map to a model's.
#pragma once

#include <string>
#include <vector>

#include "program/space.h"

namespace fastdt {

enum class Head { kTanh, kLinear, kGaussian, kCategorical };

// The fields of fastdt/compiler/rules.py, in their order. fastdt.spec.ActingSpec documents them.
// Each vector of doubles has one value, or one for each dimension.
struct EpisodeRules {
  std::vector<int> observation_shape;  // of a dict or a tuple, once it is flattened
  std::vector<Space> observation_spaces;
  Space action_space;
  int n_actions;
  Head head;
  bool reward_head, reads_rewards;
  std::vector<double> state_mean, state_std, state_low, state_high;
  int horizon;  // 0 if the model reads none
  bool horizon_restarts;
  double return_scale, return_low, return_high, reward_scale;
  bool whole_returns, delayed_rewards;
  std::vector<double> action_offset, action_scale, action_low, action_high;
  bool feed_back_clipped, sample;
  bool reads_returns;
  double target_return;
  int history_steps;
  bool recurrent;
  // These are empty, or have an entry for each value of the action, or each sensor channel.
  std::vector<std::string> observation_names, action_names;
  std::vector<double> plausible_low, plausible_high;

  static constexpr int kMaxHorizon = 1 << 24;  // float32 counts exactly up to here

  // Throws std::invalid_argument if the sizes disagree or are out of range.
  void check() const;

  bool discrete() const { return head == Head::kCategorical; }
  bool gives_distribution() const { return discrete() || head == Head::kGaussian; }
  // A channel's stored name, or else the expression that picks it, such as obs['arm'][2].
  std::string observation_name(int channel) const;
  std::string action_name(int channel) const;
  // The number of action names: one for each value, or for each choice of a lone discrete one.
  int n_action_channels() const {
    return action_space.shape.empty() ? n_actions : action_space.size();
  }
  // The columns of a flattened observation that are not pixels.
  std::vector<int> sensor_channels() const;
  int observation_size() const;
  int state_size() const { return observation_size() + (horizon > 0); }
  int n_inputs() const { return n_actions + 1 + state_size(); }
  int n_action_outputs() const { return head == Head::kGaussian ? 2 * n_actions : n_actions; }
  int n_reward_outputs() const { return reward_head ? n_actions + 1 : 0; }
  int n_outputs() const { return n_action_outputs() + n_reward_outputs(); }
};

// These throw std::invalid_argument for anything malformed.
EpisodeRules read_rules(Stream& in);
EpisodeRules read_rules(Bytes bytes);

}  // namespace fastdt
