/* fastdt for C and C++: runs the program file that `fastdt convert SOURCE policy.fastdt` writes.
 *
 * Everything is in the environment's own units, and means what it does for fastdt.Policy in Python.
 * A function that fails returns a status other than FASTDT_OK and changes nothing, and
 * fastdt_last_error() says why. No C++ exception leaves the library.
 *
 * One thread at a time may call the functions under "Acting". Those under "Watching" and
 * "Updating" may be called from any thread meanwhile, and never make an action wait for them.
 */
#ifndef FASTDT_H
#define FASTDT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#pragma GCC visibility push(default)

typedef struct fastdt_policy fastdt_policy;

typedef enum fastdt_status {
  FASTDT_OK = 0,
  FASTDT_INVALID_ARGUMENT = 1, /* such as a wrong size, a NaN or a missing target */
  FASTDT_CANNOT_READ = 2,      /* the file is missing, or may not be read */
  FASTDT_BAD_FILE = 3,         /* it is damaged, newer than this library, or not a program file */
  FASTDT_OUT_OF_MEMORY = 4,
  FASTDT_BUSY = 5,        /* another thread is acting with this policy */
  FASTDT_CANNOT_SWAP = 6, /* the new model could not go on with the episodes exactly */
  FASTDT_SYSTEM_ERROR = 7 /* for example, a thread could not be started */
} fastdt_status;

/* The message of this thread's last failure. It holds until that thread's next failure. */
const char* fastdt_last_error(void);
/* The library's release, such as "0.2.0". */
const char* fastdt_version(void);

/* Loading */

typedef enum fastdt_precision {
  FASTDT_FLOAT32 = 0,
  FASTDT_BFLOAT16 = 1,
  FASTDT_INT16 = 2,
  FASTDT_INT8 = 3
} fastdt_precision;

/* Whether actions are drawn from the model's distribution. By default the file decides. */
typedef enum fastdt_sampling {
  FASTDT_AS_STORED = 0,
  FASTDT_GREEDY = 1,
  FASTDT_SAMPLE = 2
} fastdt_sampling;

/* Zero is the default of every field. */
typedef struct fastdt_options {
  int num_envs; /* 0 means 1 */
  int threads;  /* that work on one call, the caller's included; 0 means 1 */
  fastdt_precision precision;
  fastdt_sampling sampling;
  bool manual_prefill; /* no worker runs between calls: call fastdt_prefill() yourself */
  bool busy_wait;      /* the workers never sleep, so each takes a whole core */
  bool has_seed;       /* without one, each load draws its own */
  uint64_t seed;
  double deadline;     /* in seconds: longer calls count as misses; 0 counts none */
  size_t memory_limit; /* in bytes, for one load or swap; 0 means half of the machine's */
} fastdt_options;

/* These allocate all memory and warm the policy up. `options` may be NULL. The policy keeps no
 * pointer to `data`. On failure `*policy` is NULL. */
fastdt_status fastdt_load(const char* path, const fastdt_options* options, fastdt_policy** policy);
fastdt_status fastdt_load_memory(const void* data, size_t n_bytes, const fastdt_options* options,
                                 fastdt_policy** policy);
/* `policy` may be NULL. No other thread may be using it. */
void fastdt_free(fastdt_policy* policy);

typedef enum fastdt_space_kind {
  FASTDT_BOX = 0,
  FASTDT_IMAGE = 1,
  FASTDT_DISCRETE = 2, /* Gymnasium's Discrete if its rank is 0, and otherwise MultiDiscrete */
  FASTDT_BINARY = 3
} fastdt_space_kind;

/* One array of an observation, or the action. Its axes are in the order that the environment has.
 */
typedef struct fastdt_space {
  const char* name; /* its key in a dict, with "/" between nested keys; "" for a lone array */
  fastdt_space_kind kind;
  int rank;
  const int* shape;
  size_t offset, size; /* where its values lie among the observation's */
  /* Discrete and binary value i is a whole number from start[i] to start[i] + choices[i] - 1. */
  const int *choices, *start;
} fastdt_space;

/* Nothing here changes for as long as the policy exists. */
typedef struct fastdt_info {
  int num_envs;
  size_t n_obs;    /* the values in one observation, whose arrays lie side by side */
  size_t n_action; /* the values in one action */
  int n_choices;   /* of all values of a discrete or binary action together, and otherwise 0 */
  int obs_rank;
  const int* obs_shape; /* of a dict or a tuple, once it is flattened */
  const char* kernels;  /* the instruction set in use, such as "avx2" or "neon" */
  int n_obs_spaces;
  const fastdt_space* obs_spaces;
  const fastdt_space* action_space;
} fastdt_info;

/* These give NULL if there is no such policy or channel. The results last as long as the policy.
 * A channel without a stored name has one such as "obs[3]", "obs['arm'][0]" or "action[1]". */
const fastdt_info* fastdt_get_info(const fastdt_policy* policy);
const char* fastdt_obs_name(const fastdt_policy* policy, size_t channel);
const char* fastdt_action_name(const fastdt_policy* policy, size_t channel);

/* Acting. A call that succeeds allocates nothing. With manual_prefill and one thread, it also makes
 * no system call and takes no lock. */

/* These two are for the calls that take one number. The batch calls take NULL instead.
 * As a reward: the policy assumes the one that it predicted, or 0 if it predicts none. */
#define FASTDT_NO_REWARD (-1e300)
/* As a target: the last one stays, which at first is the file's. */
#define FASTDT_SAME_TARGET (-1e300)

/* Begins a new episode in every environment. */
fastdt_status fastdt_reset(fastdt_policy* policy, double target_return);

/* One step of a policy with one environment. `reward` was earned by the previous action. Discrete
 * values, of observations and of actions, are whole numbers. */
fastdt_status fastdt_act(fastdt_policy* policy, const float* obs, size_t n_obs, double reward,
                         float* action, size_t n_action);
/* The step for a dropped sensor frame: the last observation stands in for the missing one. */
fastdt_status fastdt_act_without_obs(fastdt_policy* policy, double reward, float* action,
                                     size_t n_action);

typedef enum fastdt_obs_type {
  FASTDT_OBS_FLOAT = 0,
  FASTDT_OBS_DOUBLE = 1,
  FASTDT_OBS_UINT8 = 2,
  FASTDT_OBS_DROPPED = 3 /* as in fastdt_act_without_obs(): `obs` and `n_obs` are not read */
} fastdt_obs_type;

/* The inputs of one step, with a row for each environment that takes part. NULL means not given. */
typedef struct fastdt_inputs {
  const void* obs;
  size_t n_obs; /* in all rows together */
  fastdt_obs_type obs_type;
  const double* rewards;  /* [rows] */
  const float* executed;  /* [rows][n_action]: the previous actions as they were really applied */
  const bool* first;      /* [rows]: true where this observation begins a new episode */
  const int64_t* env_ids; /* [n_env_ids]; without them, the rows are all environments in order */
  size_t n_env_ids;
  const bool* action_mask; /* [rows][n_choices]: true for each choice that is legal */
} fastdt_inputs;

/* fastdt_act() in full. `n_actions` counts the values in all rows together. */
fastdt_status fastdt_act_batch(fastdt_policy* policy, const fastdt_inputs* inputs, float* actions,
                               size_t n_actions);
/* Begins new episodes in `env_ids`, or in all environments if that is NULL. `targets` and
 * `horizons` have a value for each of them. If either is NULL, they keep their own. */
fastdt_status fastdt_reset_batch(fastdt_policy* policy, const int64_t* env_ids, size_t n_env_ids,
                                 const double* targets, const int* horizons);

/* Computes now what the next step can already know. It never changes an action. */
fastdt_status fastdt_prefill(fastdt_policy* policy);
/* Gives each environment a new stream of random numbers. Episodes go on. */
fastdt_status fastdt_seed(fastdt_policy* policy, uint64_t seed);

/* Watching */

typedef struct fastdt_episode {
  int64_t timestep;     /* the steps taken so far */
  double return_to_go;  /* at the last step; before the first, the target */
  double target_return; /* NaN until there is one */
} fastdt_episode;

fastdt_status fastdt_get_episode(const fastdt_policy* policy, int env_id, fastdt_episode* episode);

/* Counts since the load, or since fastdt_clear_health(). Times are in seconds. */
typedef struct fastdt_health {
  uint64_t steps; /* calls that gave actions */
  /* A quantile is at most 3.2% too high. The maximum is exact. */
  double latency_p50, latency_p99, latency_p999, latency_max;
  uint64_t deadline_misses;
  uint64_t late_prefills;  /* calls that had to compute the window, or wait for the worker to */
  uint64_t dropped_frames; /* steps without an observation */
  uint64_t out_of_range;   /* observations with a channel far outside the training data */
  uint64_t swaps;          /* that have taken over */
} fastdt_health;

fastdt_status fastdt_get_health(const fastdt_policy* policy, fastdt_health* health);
/* Sets counts[channel] to how often that channel was far outside the training data. */
fastdt_status fastdt_get_out_of_range(const fastdt_policy* policy, uint64_t* counts, size_t n_obs);
fastdt_status fastdt_clear_health(fastdt_policy* policy);

/* Updating */

/* Loads another model on the calling thread, which takes milliseconds, and gives it the episodes'
 * history. The first action that begins after this returns is the new model's. Its observations and
 * actions must be the same. The old model's memory is freed by the next swap. */
fastdt_status fastdt_swap(fastdt_policy* policy, const char* path);
fastdt_status fastdt_swap_memory(fastdt_policy* policy, const void* data, size_t n_bytes);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#endif
