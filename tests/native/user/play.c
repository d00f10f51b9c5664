/* play POLICY STEPS: prints the action for each recorded step.
 * A step is a double, the reward, and then the observation: bytes if it is an image, or floats.
 * A reward of NaN begins an episode. */
#include <fastdt.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static void check(fastdt_status status) {
  if (status == FASTDT_OK) return;
  fprintf(stderr, "%s\n", fastdt_last_error());
  exit(status);
}

int main(int argc, char** argv) {
  FILE* steps = argc == 3 ? fopen(argv[2], "rb") : NULL;
  if (!steps) return 64;
  fastdt_policy* policy;
  check(fastdt_load(argv[1], NULL, &policy));
  const fastdt_info* info = fastdt_get_info(policy);
  const bool image = info->obs_rank == 3;
  const size_t obs_bytes = info->n_obs * (image ? 1 : sizeof(float));
  void* obs = malloc(obs_bytes);
  float* action = malloc(info->n_action * sizeof(float));

  double reward;
  while (fread(&reward, sizeof reward, 1, steps) && fread(obs, obs_bytes, 1, steps)) {
    if (isnan(reward)) {
      check(fastdt_reset(policy, FASTDT_SAME_TARGET));
      reward = FASTDT_NO_REWARD;
    }
    if (image) {
      const fastdt_inputs inputs = {.obs = obs,
                                    .n_obs = info->n_obs,
                                    .obs_type = FASTDT_OBS_UINT8,
                                    .rewards = reward == FASTDT_NO_REWARD ? NULL : &reward};
      check(fastdt_act_batch(policy, &inputs, action, info->n_action));
    } else {
      check(fastdt_act(policy, obs, info->n_obs, reward, action, info->n_action));
    }
    for (size_t i = 0; i < info->n_action; ++i) printf("%.9g ", action[i]);
    puts("");
  }
  free(obs);
  free(action);
  fastdt_free(policy);
  return 0;
}
