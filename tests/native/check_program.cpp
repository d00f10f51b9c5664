// Prints a program file's actions for observations that are all ones.
#include "check.h"
#include "fastdt.h"

void check_program(const char* path) {
  fastdt_policy* policy;
  expect_near(fastdt_load(path, nullptr, &policy), FASTDT_OK, 0, fastdt_last_error());
  const std::vector<float> obs(fastdt_get_info(policy)->n_obs, 1);
  std::vector<float> action(fastdt_get_info(policy)->n_action);
  std::printf("actions");
  for (int step = 0; step < 8; ++step) {
    expect_near(fastdt_act(policy, obs.data(), obs.size(), 0, action.data(), action.size()),
                FASTDT_OK, 0, fastdt_last_error());
    for (const float value : action) std::printf(" %.7f", value);
  }
  std::puts("");
  fastdt_free(policy);
}
