// threads POLICY: one thread acts, a second swaps and a third reads the health.
#include <atomic>
#include <thread>

#include "check.h"
#include "fastdt.h"

namespace {

void check(fastdt_status status) { expect_near(status, FASTDT_OK, 0, fastdt_last_error()); }

// The swaps bring the same model again, so they must change no action.
void play(const char* path, const fastdt_options& options) {
  constexpr int kSwaps = 30;
  fastdt_policy *policy, *undisturbed;
  check(fastdt_load(path, &options, &policy));
  check(fastdt_load(path, &options, &undisturbed));
  const fastdt_info& info = *fastdt_get_info(policy);
  std::atomic<bool> done = false;
  const auto stopped = [&] { return done.load(std::memory_order_relaxed); };  // orders nothing

  std::thread swapper([&] {
    while (!stopped()) check(fastdt_swap(policy, path));
  });
  std::thread watcher([&] {
    std::vector<std::uint64_t> counts(info.n_obs);
    std::uint64_t n_swaps = 0;
    while (n_swaps < kSwaps) {
      fastdt_health health;
      fastdt_episode episode;
      check(fastdt_get_health(policy, &health));
      check(fastdt_get_episode(policy, info.num_envs - 1, &episode));
      check(fastdt_get_out_of_range(policy, counts.data(), counts.size()));
      expect_true(fastdt_obs_name(policy, n_swaps % info.n_obs) != nullptr, "a channel has a name");
      if (health.swaps > 0) check(fastdt_clear_health(policy));
      n_swaps += health.swaps;
      std::this_thread::yield();
    }
    done = true;
  });

  std::vector<float> actions(info.num_envs * info.n_action), expected = actions;
  for (int step = 1; !stopped(); ++step) {
    const auto obs = random_floats(info.num_envs * info.n_obs, step % 16 ? 1 : 200);
    const fastdt_inputs inputs{.obs = obs.data(), .n_obs = obs.size()};
    for (fastdt_policy* each : {undisturbed, policy}) {
      std::swap(actions, expected);
      if (step % 23 == 0) check(fastdt_reset(each, step % 10));
      check(fastdt_act_batch(each, &inputs, actions.data(), actions.size()));
      if (options.manual_prefill) check(fastdt_prefill(each));
    }
    for (std::size_t i = 0; i < actions.size(); ++i) {
      expect_near(actions[i], expected[i], 1e-4, "an action during swaps");
    }
  }
  swapper.join();
  watcher.join();
  fastdt_free(policy);
  fastdt_free(undisturbed);
}

}  // namespace

int main(int, char** arguments) {
  play(arguments[1], {});
  play(arguments[1], {.manual_prefill = true});
  play(arguments[1], {.num_envs = 3, .threads = 2});
  play(arguments[1], {.busy_wait = true});
}
