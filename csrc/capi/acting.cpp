// The C functions of the control loop.
#include <algorithm>

#include "capi/errors.h"
#include "capi/policy.h"

namespace fastdt {
namespace {

int n_rows_of(const fastdt_policy& policy, const std::int64_t* env_ids, std::size_t n_env_ids) {
  require(env_ids || n_env_ids == 0, "env_ids is NULL, but n_env_ids is not 0");
  require(n_env_ids <= std::size_t(policy.info.num_envs), "n_env_ids exceeds num_envs");
  return env_ids ? n_env_ids : policy.info.num_envs;
}

const double* as_doubles(const auto* values, std::size_t n, std::vector<double>& storage) {
  if (!values) return nullptr;
  std::copy_n(values, n, storage.begin());
  return storage.data();
}

std::optional<Observation> observations_of(const fastdt_inputs& inputs, std::size_t expected) {
  require(is_up_to(inputs.obs_type, FASTDT_OBS_DROPPED), "obs_type is not a fastdt_obs_type");
  if (inputs.obs_type == FASTDT_OBS_DROPPED) return {};
  require(inputs.obs, "obs is NULL");
  require_size("n_obs", inputs.n_obs, expected);
  if (inputs.obs_type == FASTDT_OBS_FLOAT) return static_cast<const float*>(inputs.obs);
  if (inputs.obs_type == FASTDT_OBS_DOUBLE) return static_cast<const double*>(inputs.obs);
  return static_cast<const std::uint8_t*>(inputs.obs);
}

void act(fastdt_policy& policy, const fastdt_inputs& inputs, float* actions, std::size_t size) {
  const Clock::time_point start = Clock::now();
  const BusyFlag::Guard guard(policy.busy);
  const int n_rows = n_rows_of(policy, inputs.env_ids, inputs.n_env_ids);
  const std::size_t n_values = n_rows * policy.info.n_action;
  require_size("the number of action values", size, n_values);
  require(!inputs.action_mask || policy.info.n_choices, "action_mask needs discrete actions");
  const std::size_t n_choices = std::size_t(n_rows) * policy.info.n_choices;
  policy.actor.act({.n_rows = n_rows,
                    .observations = observations_of(inputs, n_rows * policy.info.n_obs),
                    .env_ids = inputs.env_ids,
                    .rewards = inputs.rewards,
                    .first = as_doubles(inputs.first, n_rows, policy.first),
                    .executed = as_doubles(inputs.executed, n_values, policy.executed),
                    .action_mask = as_doubles(inputs.action_mask, n_choices, policy.action_mask),
                    .actions = &given(actions, "action"),
                    .choices = policy.choices.data()});
  if (policy.info.n_choices) std::copy_n(policy.choices.begin(), n_values, actions);
  policy.actor.health.count_call(start);
}

fastdt_status act_alone(fastdt_policy* policy, fastdt_inputs inputs, double reward, float* action,
                        std::size_t n_action) {
  return guarded([&] {
    require(given(policy, "policy").info.num_envs == 1,
            "this policy has several environments: use fastdt_act_batch");
    if (reward != FASTDT_NO_REWARD) inputs.rewards = &reward;
    act(*policy, inputs, action, n_action);
  });
}

}  // namespace
}  // namespace fastdt

using namespace fastdt;

fastdt_status fastdt_act(fastdt_policy* policy, const float* obs, size_t n_obs, double reward,
                         float* action, size_t n_action) {
  return act_alone(policy, {.obs = obs, .n_obs = n_obs}, reward, action, n_action);
}

fastdt_status fastdt_act_without_obs(fastdt_policy* policy, double reward, float* action,
                                     size_t n_action) {
  return act_alone(policy, {.obs_type = FASTDT_OBS_DROPPED}, reward, action, n_action);
}

fastdt_status fastdt_act_batch(fastdt_policy* policy, const fastdt_inputs* inputs, float* actions,
                               size_t n_actions) {
  return guarded(
      [&] { act(given(policy, "policy"), given(inputs, "inputs"), actions, n_actions); });
}

fastdt_status fastdt_reset(fastdt_policy* policy, double target_return) {
  return guarded([&] {
    const BusyFlag::Guard guard(given(policy, "policy").busy);
    std::ranges::fill(policy->targets, target_return);
    const double* targets = target_return == FASTDT_SAME_TARGET ? nullptr : policy->targets.data();
    policy->actor.reset(policy->info.num_envs, nullptr, targets, nullptr);
  });
}

fastdt_status fastdt_reset_batch(fastdt_policy* policy, const int64_t* env_ids, size_t n_env_ids,
                                 const double* targets, const int* horizons) {
  return guarded([&] {
    const BusyFlag::Guard guard(given(policy, "policy").busy);
    const int n_rows = n_rows_of(*policy, env_ids, n_env_ids);
    policy->actor.reset(n_rows, env_ids, targets, as_doubles(horizons, n_rows, policy->horizons));
  });
}

fastdt_status fastdt_prefill(fastdt_policy* policy) {
  return guarded([&] { given(policy, "policy").actor.prepare(); });
}

fastdt_status fastdt_seed(fastdt_policy* policy, uint64_t seed) {
  return guarded([&] { given(policy, "policy").actor.reseed(seed); });
}
