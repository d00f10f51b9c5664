#include "engine/episodes.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <stdexcept>
#include <utility>

namespace fastdt {
namespace {

std::string text_of(double value) {
  char text[32];
  std::snprintf(text, sizeof text, "%g", value);
  return text;
}

std::string complaint(const std::string& name, double value) {
  if (std::isnan(value)) return name + " is NaN";
  if (std::isinf(value)) return name + " is infinite";
  return name + " is " + text_of(value) + ", which is too large: after scaling, the limit is " +
         text_of(kLargestInput);
}

}  // namespace

EpisodeTracker::EpisodeTracker(const EpisodeRules& rules, int num_envs)
    : rules_(rules),
      n_actions_(rules.n_actions),
      observation_size_(rules.observation_size()),
      history_(rules, num_envs),
      buffer_(history_.buffer()) {
  const std::size_t n = num_envs;
  claim_memory(n * (32. * n_actions_ + sizeof(Env) + sizeof(RawStep) +
                    rules.sample * sizeof(std::mt19937_64)));
  envs_.resize(n);
  for (auto* values : {&last_actions_, &reward_slopes_, &staged_actions_}) {
    values->resize(n * n_actions_);
  }
  distributions_.resize(n * (2 * n_actions_ + 1));
  generators_.resize(rules.sample ? n : 0);
  env_ids_.resize(n);
  steps_.resize(n);
  restart();
}

void EpisodeTracker::restart() {
  for (Env& env : envs_) {
    env.timestep = 0;
    env.target = rules_.target_return;
    env.return_to_go = rules_.target_return;
    env.horizon = rules_.horizon;
  }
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

// Names the first of a row's inputs that is not usable().
void EpisodeTracker::refuse_unusable(int row, const float* inputs) const {
  const RawStep& step = steps_[row];
  const auto first_in = [](const float* values, std::size_t n) -> std::size_t {
    return std::find_if_not(values, values + n, usable<float>) - values;
  };
  if (const std::size_t i = first_in(inputs, n_actions_); i < n_actions_) {
    const std::string name = rules_.action_names.empty() ? "" : " (" + rules_.action_name(i) + ")";
    refuse(row, complaint("executed[" + std::to_string(i) + "]" + name, step.last_action[i]));
  }
  const std::size_t i = first_in(inputs + n_actions_ + 1, observation_size_);
  if (i == observation_size_) refuse(row, complaint("the return-to-go", step.return_to_go));
  const bool has_own_name = !rules_.observation_names.empty() ||
                            !rules_.observation_spaces[0].name.empty() ||
                            rules_.observation_shape.size() > 1;
  const std::string name = has_own_name ? " (" + rules_.observation_name(i) + ")" : "";
  const double value =
      std::visit([&](auto values) -> double { return values[i]; }, step.observation);
  refuse(row, complaint("observation value " + std::to_string(i) + name, value));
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

void EpisodeTracker::reset(const Model& model, int n_rows, const std::int64_t* env_ids,
                           const double* targets, const double* horizons) {
  if (horizons && !rules_.horizon) {
    throw std::invalid_argument("this policy was not trained to read a horizon");
  }
  select(n_rows, env_ids);
  for (int row = 0; row < n_rows; ++row) {
    const Env& env = envs_[env_ids_[row]];
    const double target = steps_[row].target = targets ? targets[row] : double{env.target};
    if (targets && !usable(target / model.rules().return_scale)) {
      refuse(row, complaint("target_return", target));
    }
    const double horizon = horizons ? horizons[row] : env.horizon;
    if (horizons &&
        !(horizon >= 1 && horizon <= EpisodeRules::kMaxHorizon && horizon == std::trunc(horizon))) {
      refuse(row, "horizon must be a whole number from 1 to " +
                      std::to_string(EpisodeRules::kMaxHorizon));
    }
    steps_[row].horizon = horizon;
  }
  for (int row = 0; row < n_rows; ++row) {
    Env& env = envs_[env_ids_[row]];
    env.timestep = 0;
    env.target = steps_[row].target;
    env.return_to_go = steps_[row].target;
    env.horizon = steps_[row].horizon;
  }
}

void EpisodeTracker::stage_action(const ActCall& call, int row, double* action) const {
  const std::size_t n = n_actions_;
  if (!call.executed) {
    std::copy_n(&last_actions_[env_ids_[row] * n], n, action);
  } else if (!rules_.discrete()) {
    std::copy_n(call.executed + row * n, n, action);
  } else {
    const Space& space = rules_.action_space;
    const int n_values = space.choices.size();
    std::fill_n(action, n, 0.);
    for (int i = 0; i < n_values; action += space.choices[i++]) {
      const double choice = call.executed[std::size_t(row) * n_values + i];
      if (!space.allows(i, choice)) {
        refuse(row, space.expression("executed", i) + " is " + text_of(choice) +
                        ", but actions are " + space.describe_choices(i));
      }
      action[static_cast<int>(choice) - space.start[i]] = 1;
    }
  }
}

void EpisodeTracker::check_mask(const double* mask, int row) const {
  if (!rules_.discrete()) refuse(row, "action_mask needs discrete actions");
  if (rules_.reads_rewards)
    refuse(row, "a Trajectory Transformer's plan cannot follow an action_mask");
  if (!std::all_of(mask, mask + n_actions_, [](double x) { return x == 0 || x == 1; })) {
    refuse(row, "action_mask must be a mask of true and false");
  }
  for (int i = 0; const int n : rules_.action_space.choices) {
    if (std::count(mask, mask + n, 1.) == 0) {
      refuse(row,
             "action_mask leaves no choice for " + rules_.action_space.expression("action", i));
    }
    mask += n, ++i;
  }
}

void EpisodeTracker::check_choices(Observation observation, int row) const {
  for (int first = 0; const Space& space : rules_.observation_spaces) {
    for (int i = 0; i < std::ssize(space.choices); ++i) {
      const double value =
          std::visit([&](auto values) -> double { return values[first + i]; }, observation);
      if (space.allows(i, value)) continue;
      refuse(row, rules_.observation_name(first + i) + " is " + text_of(value) + ", but it takes " +
                      space.describe_choices(i));
    }
    first += space.size();
  }
}

// The last step's prediction, corrected for how the executed action differed from the chosen one.
double EpisodeTracker::predicted_reward(int row, const double* action) const {
  const std::size_t start = env_ids_[row] * n_actions_;
  double reward = envs_[env_ids_[row]].predicted_reward;
  for (std::size_t i = 0; i < n_actions_; ++i) {
    reward += reward_slopes_[start + i] * (action[i] - last_actions_[start + i]);
  }
  return reward;
}

// For a dropped frame it is the last one, which stays valid until the next call.
Observation EpisodeTracker::observation_of(const ActCall& call, int row) {
  if (call.observations) {
    const auto own = [&](auto all) -> Observation { return all + row * observation_size_; };
    return std::visit(own, *call.observations);
  }
  if (steps_[row].timestep == 0) refuse(row, "an episode's first step needs an observation");
  const int env = env_ids_[row];
  return history_.read(env, history_.newest(env, 1).first, buffer_)->observation;
}

void EpisodeTracker::stage(const ActCall& call, int row, Model& model) {
  const EpisodeRules& rules = model.rules();
  const Env& env = envs_[env_ids_[row]];
  const double first = call.first ? call.first[row] : 0;
  if (first != 0 && first != 1) refuse(row, "first must be a mask of true and false");
  if (std::isnan(env.target)) {
    refuse(row, "there is no target return: pass target_return to Policy.load or to reset");
  }
  double* action = &staged_actions_[row * n_actions_];
  stage_action(call, row, action);
  RawStep& step = steps_[row] = {.timestep = first ? 0 : std::int64_t{env.timestep},
                                 .horizon = env.horizon,
                                 .target = env.target,
                                 .return_to_go = env.target,
                                 .reward = call.rewards ? call.rewards[row] : NAN,
                                 .last_action = action};
  if (step.timestep > 0) {
    const double reward = call.rewards ? step.reward : predicted_reward(row, action);
    step.return_to_go = env.return_left - reward;
  } else if (!call.executed) {  // the last episode's action may not suit this model
    std::ranges::copy(rules.action_offset, action);
  }
  if (call.rewards && !usable(step.reward / rules.return_scale)) {
    refuse(row, complaint("reward", step.reward));
  }
  step.observation = observation_of(call, row);
  check_choices(step.observation, row);
  if (call.action_mask) check_mask(call.action_mask + row * n_actions_, row);
  if (!model.set_row(row, env_ids_[row], step)) refuse_unusable(row, model.inputs(row));
}

void EpisodeTracker::commit(const ActCall& call, int row, const Model& model, Health& health) {
  const std::size_t id = env_ids_[row];
  RawStep& step = steps_[row];
  if (!call.observations) {
    step.observation = observation_of(call, row);
    health.dropped_frames += 1;
  } else if (model.units.count_out_of_range(step.observation, health.out_of_range_by_channel)) {
    health.out_of_range += 1;
  }
  history_.append(id, step);

  const float* outputs = model.outputs(row);
  double* fed_back = &last_actions_[id * n_actions_];
  std::mt19937_64* generator = generators_.empty() || call.greedy ? nullptr : &generators_[id];
  if (rules_.discrete()) {
    const double* mask = call.action_mask ? call.action_mask + row * n_actions_ : nullptr;
    std::int64_t* action = call.choices + row * rules_.action_space.choices.size();
    model.units.choose(outputs, mask, generator, action, fed_back, distribution(id).data());
  } else {
    model.units.decode(outputs, generator, call.actions + row * n_actions_, fed_back,
                       distribution(id).data());
  }
  Env& env = envs_[id];
  env.predicted_reward =
      model.units.predict_reward(outputs, fed_back, &reward_slopes_[id * n_actions_]);
  env.timestep = step.timestep + 1;
  env.return_left = step.return_to_go;
  env.return_to_go = model.rules().delayed_rewards ? step.target : step.return_to_go;
  missed_reward_ |= !call.rewards && step.timestep > 0;
}

std::vector<float> EpisodeTracker::window(int env, const Model& model) {
  const std::size_t n_inputs = model.rules().n_inputs();
  const int n_steps = std::min<std::int64_t>(model.rules().history_steps, envs_[env].timestep);
  const auto [first, end] = history_.newest(env, n_steps);
  std::vector<float> inputs((end - first) * n_inputs);
  for (std::int64_t index = first; index < end; ++index) {
    model.units.encode(*history_.read(env, index, buffer_), &inputs[(index - first) * n_inputs]);
  }
  return inputs;
}

void EpisodeTracker::act(const ActCall& call, Model& model, Health& health) {
  select(call.n_rows, call.env_ids);
  if (call.n_rows == 0) return;
  for (int row = 0; row < call.n_rows; ++row) stage(call, row, model);

  // The engine overwrites the cache of an episode that ended even if this step then fails, so the
  // new timesteps are stored first.
  for (int row = 0; row < call.n_rows; ++row) envs_[env_ids_[row]].timestep = steps_[row].timestep;
  const bool was_prefilled = model.engine->step(model.batch(call.n_rows));
  for (int row = 0; row < call.n_rows; ++row) {
    const std::span outputs(model.outputs(row), model.rules().n_outputs());
    if (!std::ranges::all_of(outputs, usable<float>)) {
      refuse(row, "the model's output overflowed on this input");
    }
  }
  for (int row = 0; row < call.n_rows; ++row) commit(call, row, model, health);
  if (!was_prefilled) health.late_prefills += 1;
}

}  // namespace fastdt
