#include "engine/episodes.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <sstream>
#include <stdexcept>
#include <utility>

#include "program/arena.h"

namespace fastdt {
namespace {

std::string complaint(const std::string& name, double value) {
  std::ostringstream text;
  text << name << " is ";
  if (std::isnan(value)) {
    text << "NaN";
  } else if (std::isinf(value)) {
    text << "infinite";
  } else {
    text << value << ", which is too large: after scaling, the limit is " << kLargestInput;
  }
  return text.str();
}

void broadcast(std::vector<double>& values, int size) { values.resize(size, double{values[0]}); }

}  // namespace

EpisodeTracker::EpisodeTracker(EpisodeRules rules, int num_envs)
    : rules_(std::move(rules)),
      observation_size_(rules_.observation_size()),
      n_inputs_(rules_.n_inputs()) {
  rules_.check();
  if (num_envs < 1) throw std::invalid_argument("num_envs must be at least 1");
  const std::size_t n = num_envs;
  require_memory(n * (4. * n_inputs_ + 20. * rules_.n_actions + sizeof(std::mt19937_64)));
  // An image's mean and standard deviation stay scalars. As arrays, they would be two more images
  // to read in each step.
  const auto is_finite = [](double bound) { return std::isfinite(bound); };
  clips_states_ = std::ranges::any_of(rules_.state_low, is_finite) ||
                  std::ranges::any_of(rules_.state_high, is_finite);
  const bool uniform = rules_.state_mean.size() == 1 && rules_.state_std.size() == 1 &&
                       !clips_states_ && !rules_.horizon;
  for (auto* values :
       {&rules_.state_mean, &rules_.state_std, &rules_.state_low, &rules_.state_high}) {
    broadcast(*values, uniform ? 1 : rules_.state_size());
  }
  for (auto* values :
       {&rules_.action_offset, &rules_.action_scale, &rules_.action_low, &rules_.action_high}) {
    broadcast(*values, rules_.n_actions);
  }
  for (const double deviation : rules_.state_std) state_gain_.push_back(1 / deviation);

  envs_.resize(n, {.horizon = rules_.horizon});
  last_actions_.resize(n * rules_.n_actions);
  reward_outputs_.resize(n * rules_.n_reward_outputs());
  generators_.resize(rules_.sample ? n : 0);
  env_ids_.resize(n);
  timesteps_.resize(n);
  returns_to_go_.resize(n);
  horizons_.resize(n);
  inputs_.resize(n * n_inputs_);
  outputs_.resize(n * rules_.n_outputs());
}

void EpisodeTracker::restart(std::uint64_t seed) {
  std::ranges::fill(envs_, Env{.horizon = rules_.horizon});
  reseed(seed);
}

void EpisodeTracker::reseed(std::uint64_t seed) {
  for (std::uint64_t env = 0; env < generators_.size(); ++env) {
    std::seed_seq sequence{seed & 0xffffffff, seed >> 32, env};
    generators_[env].seed(sequence);
  }
}

void EpisodeTracker::refuse(int row, const std::string& problem) const {
  const std::string where = "environment " + std::to_string(env_ids_[row]) + ": ";
  throw std::invalid_argument(num_envs() > 1 ? where + problem : problem);
}

// Fills env_ids_. The caller's arrays are read once each, since another thread could change them.
void EpisodeTracker::select(int n_rows, const std::int64_t* env_ids) {
  ++n_selections_;
  for (int row = 0; row < n_rows; ++row) {
    const std::int64_t env = env_ids ? env_ids[row] : row;
    if (env < 0 || env >= num_envs()) {
      throw std::invalid_argument("env_ids holds " + std::to_string(env) + ", but num_envs is " +
                                  std::to_string(num_envs()));
    }
    if (std::exchange(envs_[env].last_selected, n_selections_) == n_selections_) {
      throw std::invalid_argument("env_ids holds " + std::to_string(env) + " twice");
    }
    env_ids_[row] = env;
  }
}

void EpisodeTracker::reset(int n_rows, const std::int64_t* env_ids, const double* targets,
                           const double* horizons) {
  if (horizons && !rules_.horizon) {
    throw std::invalid_argument("this policy was not trained to read a horizon");
  }
  select(n_rows, env_ids);
  for (int row = 0; row < n_rows; ++row) {
    const double target = returns_to_go_[row] =
        targets ? targets[row] : envs_[env_ids_[row]].target;
    if (targets && !usable(target / rules_.return_scale)) {
      refuse(row, complaint("target_return", target));
    }
    const double horizon = horizons_[row] = horizons ? horizons[row] : envs_[env_ids_[row]].horizon;
    if (horizons &&
        !(horizon >= 1 && horizon <= EpisodeRules::kMaxHorizon && horizon == std::trunc(horizon))) {
      refuse(row, "horizon must be a whole number from 1 to " +
                      std::to_string(EpisodeRules::kMaxHorizon));
    }
  }
  for (int row = 0; row < n_rows; ++row) {
    envs_[env_ids_[row]].timestep = 0;
    envs_[env_ids_[row]].target = returns_to_go_[row];
    envs_[env_ids_[row]].horizon = horizons_[row];
  }
}

// Returns the reward that the last step's reward head predicts for the action taken, or 0 if the
// model has no such head.
double EpisodeTracker::predicted_reward(int row, const float* action) const {
  if (!rules_.reward_head || timesteps_[row] == 0) return 0;
  const int n = rules_.n_actions;
  const float* slopes = &reward_outputs_[env_ids_[row] * rules_.n_reward_outputs()];
  return rules_.reward_scale * std::inner_product(slopes, slopes + n, action, double{slopes[n]});
}

void EpisodeTracker::stage_return(const ActCall& call, int row, const float* action, float* token) {
  const Env& env = envs_[env_ids_[row]];
  const double reward = call.rewards ? call.rewards[row] : predicted_reward(row, action);
  if (rules_.reads_rewards) {
    if (!usable(reward)) refuse(row, complaint("reward", reward));
    *token = call.rewards ? reward : std::numeric_limits<float>::quiet_NaN();
    return;
  }
  if (std::isnan(env.target)) {
    refuse(row, "there is no target return: pass target_return to Policy.load or to reset");
  }
  double left = env.return_to_go - (rules_.delayed_rewards ? 0 : reward);
  if (timesteps_[row] == 0) left = env.target;
  if (!usable(reward / rules_.return_scale) || !usable(left / rules_.return_scale)) {
    refuse(row, complaint("reward", reward));
  }
  returns_to_go_[row] = left;
  const double scaled =
      std::min(std::max(left, rules_.return_low), rules_.return_high) / rules_.return_scale;
  *token = rules_.whole_returns ? std::trunc(scaled) : scaled;
}

void EpisodeTracker::stage_action(const ActCall& call, int row, float* action) const {
  const int n = rules_.n_actions;
  if (!call.executed) {
    std::copy_n(&last_actions_[env_ids_[row] * n], n, action);
  } else if (rules_.discrete()) {
    const double choice = call.executed[row];
    if (!(choice >= 0 && choice < n && choice == std::trunc(choice))) {
      std::ostringstream text;
      text << "executed is " << choice << ", but actions are whole numbers from 0 to " << n - 1;
      refuse(row, text.str());
    }
    std::fill_n(action, n, 0.f);
    action[static_cast<int>(choice)] = 1;
  } else {
    for (int i = 0; i < n; ++i) {
      const double given = call.executed[std::ptrdiff_t{row} * n + i];
      action[i] = (given - rules_.action_offset[i]) / rules_.action_scale[i];
      if (!usable(action[i])) refuse(row, complaint("executed[" + std::to_string(i) + "]", given));
    }
  }
}

template <typename Value>
void EpisodeTracker::stage_state(const Value* __restrict observation, int row,
                                 float* __restrict state) const {
  const int n = observation_size_;
  const double *mean = rules_.state_mean.data(), *gain = state_gain_.data();
  int n_bad = 0;  // counting has no early exit, so the loops vectorise
  if (clips_states_) {
    const double *low = rules_.state_low.data(), *high = rules_.state_high.data();
    for (int i = 0; i < n; ++i) {
      const double given = observation[i];
      const double clipped = std::min(std::max(given, low[i]), high[i]);
      // The last term is NaN for an infinite value, which clipping must not hide.
      state[i] = (clipped - mean[i]) * gain[i] + (given - given);
      n_bad += !(std::abs(state[i]) <= kLargestInput);
    }
  } else if (state_gain_.size() == 1) {
    using Wide = std::common_type_t<Value, float>;
    const Wide shift = *mean, scale = *gain;
    for (int i = 0; i < n; ++i) {
      state[i] = (observation[i] - shift) * scale;
      n_bad += !(std::abs(state[i]) <= kLargestInput);
    }
  } else {
    for (int i = 0; i < n; ++i) {
      state[i] = (observation[i] - mean[i]) * gain[i];
      n_bad += !(std::abs(state[i]) <= kLargestInput);
    }
  }
  if (n_bad == 0) return;
  const auto i = std::find_if_not(state, state + n, usable<float>) - state;
  refuse(row, complaint("observation value " + std::to_string(i), observation[i]));
}

// The steps left, the coming one included, in the units of the state's last value.
float EpisodeTracker::horizon_input(int row) const {
  const std::int64_t horizon = envs_[env_ids_[row]].horizon, i = observation_size_;
  const auto elapsed = rules_.horizon_restarts ? timesteps_[row] % horizon : timesteps_[row];
  const double left = std::max<std::int64_t>(horizon - elapsed, 1);
  const double clipped = std::min(std::max(left, rules_.state_low[i]), rules_.state_high[i]);
  return (clipped - rules_.state_mean[i]) * state_gain_[i];
}

void EpisodeTracker::choose(const ActCall& call, int row) {
  const std::ptrdiff_t n = rules_.n_actions, env = env_ids_[row];
  float* outputs = &outputs_[std::ptrdiff_t{row} * rules_.n_outputs()];
  float* fed_back = &last_actions_[env * n];
  if (rules_.discrete()) {
    // The largest logit after adding Gumbel noise is a draw from the softmax.
    for (int i = 0; rules_.sample && i < n; ++i) {
      outputs[i] += std::extreme_value_distribution<double>()(generators_[env]);
    }
    const auto choice = call.choices[row] = std::max_element(outputs, outputs + n) - outputs;
    std::fill_n(fed_back, n, 0.f);
    fed_back[choice] = 1;
    return;
  }
  for (int i = 0; i < n; ++i) {
    float value = outputs[i];
    if (rules_.head == Head::kGaussian && rules_.sample) {
      const double log_std = -5 + 3.5 * (std::tanh(outputs[n + i]) + 1);
      value += std::exp(log_std) * std::normal_distribution<double>()(generators_[env]);
    }
    if (rules_.head != Head::kLinear) value = std::tanh(value);
    const double offset = rules_.action_offset[i], scale = rules_.action_scale[i];
    const double action =
        std::min(std::max(offset + scale * value, rules_.action_low[i]), rules_.action_high[i]);
    call.actions[row * n + i] = action;
    fed_back[i] = rules_.feed_back_clipped ? (action - offset) / scale : value;
  }
}

void EpisodeTracker::act(const ActCall& call, Engine& engine) {
  select(call.n_rows, call.env_ids);
  if (call.n_rows == 0) return;
  for (int row = 0; row < call.n_rows; ++row) {
    const double first = call.first ? call.first[row] : 0;
    if (first != 0 && first != 1) refuse(row, "first must be a mask of true and false");
    timesteps_[row] = first ? 0 : envs_[env_ids_[row]].timestep;
    float* inputs = &inputs_[std::ptrdiff_t{row} * n_inputs_];
    stage_action(call, row, inputs);
    stage_return(call, row, inputs, inputs + rules_.n_actions);
    std::visit(
        [&](const auto* observations) {
          stage_state(observations + std::ptrdiff_t{row} * observation_size_, row,
                      inputs + rules_.n_actions + 1);
        },
        call.observations);
    if (rules_.horizon) inputs[n_inputs_ - 1] = horizon_input(row);
    if (timesteps_[row] == 0)
      std::fill_n(inputs, rules_.n_actions, 0.f);  // there is no last action
  }

  // The engine overwrites the cache of an episode that ended even if this step then fails, so the
  // new timesteps are stored first.
  for (int row = 0; row < call.n_rows; ++row) envs_[env_ids_[row]].timestep = timesteps_[row];
  engine.step({call.n_rows, env_ids_.data(), timesteps_.data(), inputs_.data(), outputs_.data()});
  for (std::ptrdiff_t i = 0; i < std::ptrdiff_t{call.n_rows} * rules_.n_outputs(); ++i) {
    if (!usable(outputs_[i])) {
      refuse(i / rules_.n_outputs(), "the model's output overflowed on this input");
    }
  }

  const std::ptrdiff_t n_kept = rules_.n_reward_outputs();
  for (int row = 0; row < call.n_rows; ++row) {
    choose(call, row);
    const float* outputs = &outputs_[std::ptrdiff_t{row} * rules_.n_outputs()];
    std::copy_n(outputs + rules_.n_action_outputs(), n_kept,
                reward_outputs_.data() + env_ids_[row] * n_kept);
    missed_reward_ |= !call.rewards && timesteps_[row] > 0;
    ++envs_[env_ids_[row]].timestep;
    envs_[env_ids_[row]].return_to_go = returns_to_go_[row];
  }
}

}  // namespace fastdt
