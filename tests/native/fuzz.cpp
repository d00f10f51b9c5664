// Loads files, acts with them and swaps them. test_fuzz.py sends a line for each: a seed, the file
// and the valid file that it was made from. The answer is the status of its load.
#include <unistd.h>

#include <fstream>
#include <iomanip>
#include <iostream>
#include <memory>
#include <string>

#include "check.h"
#include "fastdt.h"

namespace {

constexpr int kMostSeconds = 20;

void play(fastdt_policy* policy, int n_steps) {
  const fastdt_info& info = *fastdt_get_info(policy);
  std::vector<float> actions(info.num_envs * info.n_action);
  const auto obs = random_floats(info.num_envs * info.n_obs);
  const std::vector<double> rewards(info.num_envs, 1);
  for (int step = 0; step < n_steps; ++step) {
    const fastdt_inputs inputs{.obs = obs.data(),
                               .n_obs = obs.size(),
                               .obs_type = step == 2 ? FASTDT_OBS_DROPPED : FASTDT_OBS_FLOAT,
                               .rewards = step % 2 ? rewards.data() : nullptr};
    if (fastdt_act_batch(policy, &inputs, actions.data(), actions.size()) != FASTDT_OK) continue;
    for (const float action : actions) {
      expect_true(std::isfinite(action), "an action is finite");
    }
    if (step % 3 == 0) fastdt_prefill(policy);
  }
}

fastdt_status attempt(const std::string& path, const std::string& valid) {
  const fastdt_options options{.num_envs = int(1 + generator() % 3),
                               .threads = generator() % 8 ? 1 : 2,
                               .precision = fastdt_precision(generator() % 2 ? 0 : generator() % 4),
                               .manual_prefill = generator() % 8 != 0,
                               .has_seed = true,
                               .memory_limit = 64 << 20};
  // On the heap and of the exact size, so that AddressSanitizer sees a read past the end.
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  const std::size_t size = file.tellg();
  const auto bytes = std::make_unique<char[]>(size);
  file.seekg(0).read(bytes.get(), size);

  fastdt_policy* policy;
  const fastdt_status status = fastdt_load_memory(bytes.get(), size, &options, &policy);
  if (status == FASTDT_BAD_FILE || status == FASTDT_OUT_OF_MEMORY) return status;
  expect_near(status, FASTDT_OK, 0, fastdt_last_error());
  fastdt_obs_name(policy, generator() % fastdt_get_info(policy)->n_obs);
  fastdt_action_name(policy, 0);
  play(policy, 6);
  for (const std::string& next : {valid, path}) {
    fastdt_swap(policy, next.c_str());
    play(policy, 2);
  }
  fastdt_reset(policy, 1);
  play(policy, 2);
  fastdt_free(policy);
  return status;
}

}  // namespace

int main() {
  unsigned seed;
  for (std::string path, valid; std::cin >> seed >> std::quoted(path) >> std::quoted(valid);) {
    generator.seed(seed);
    alarm(kMostSeconds);
    std::cout << attempt(path, valid) << std::endl;
    alarm(0);
  }
}
