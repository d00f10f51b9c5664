// The C functions that describe a policy, its episodes and its health.
#include <algorithm>

#include "capi/errors.h"
#include "capi/policy.h"

using namespace fastdt;

const char* fastdt_last_error(void) { return last_error; }

const char* fastdt_version(void) { return FASTDT_VERSION; }

const fastdt_info* fastdt_get_info(const fastdt_policy* policy) {
  return policy ? &policy->info : nullptr;
}

static const char* name_of(const fastdt_policy* policy, size_t channel, bool of_action) {
  const char* name = nullptr;
  guarded([&] {
    const EpisodeRules& rules = given(policy, "policy").actor.rules;
    require(channel < (of_action ? rules.n_action_channels() : policy->info.n_obs),
            "there is no such channel");
    const std::lock_guard lock(policy->names_mutex);
    auto& names = of_action ? policy->action_names : policy->observation_names;
    const auto text = of_action ? rules.action_name(channel) : rules.observation_name(channel);
    name = names.try_emplace(channel, text).first->second.c_str();
  });
  return name;
}

const char* fastdt_obs_name(const fastdt_policy* policy, size_t channel) {
  return name_of(policy, channel, false);
}

const char* fastdt_action_name(const fastdt_policy* policy, size_t channel) {
  return name_of(policy, channel, true);
}

fastdt_status fastdt_get_episode(const fastdt_policy* policy, int env_id, fastdt_episode* episode) {
  return guarded([&] {
    const Actor& actor = given(policy, "policy").actor;
    require(env_id >= 0 && env_id < actor.num_envs(), "there is no such environment");
    const auto& [timestep, target, return_to_go] = actor.episode(env_id);
    given(episode, "episode") = {timestep, return_to_go, target};
  });
}

fastdt_status fastdt_get_health(const fastdt_policy* policy, fastdt_health* result) {
  return guarded([&] {
    const Health& health = given(policy, "policy").actor.health;
    given(result, "health") = {.steps = health.steps(),
                               .latency_p50 = health.latency_quantile(0.5),
                               .latency_p99 = health.latency_quantile(0.99),
                               .latency_p999 = health.latency_quantile(0.999),
                               .latency_max = health.latency_max(),
                               .deadline_misses = health.deadline_misses,
                               .late_prefills = health.late_prefills,
                               .dropped_frames = health.dropped_frames,
                               .out_of_range = health.out_of_range,
                               .swaps = health.swaps};
  });
}

fastdt_status fastdt_get_out_of_range(const fastdt_policy* policy, uint64_t* counts, size_t n_obs) {
  return guarded([&] {
    require_size("n_obs", n_obs, given(policy, "policy").info.n_obs);
    std::ranges::copy(policy->actor.health.out_of_range_by_channel, &given(counts, "counts"));
  });
}

fastdt_status fastdt_clear_health(fastdt_policy* policy) {
  return guarded([&] { given(policy, "policy").actor.health.clear(); });
}
