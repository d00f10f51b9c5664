// Runs a policy at 1 kHz for one second: control_loop hopper.fastdt
#include <fastdt.h>

#include <chrono>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

using namespace std::chrono_literals;

// A stand-in for your sensors and motors.
struct Robot {
  std::vector<float> obs, action;
  double reward = FASTDT_NO_REWARD;  // unless your task measures one

  bool sense() { return true; }  // fills `obs` and `reward`, or tells of a dropped frame
  void move() {}                 // applies `action`
};

void check(fastdt_status status) {
  if (status == FASTDT_OK) return;
  std::fprintf(stderr, "%s\n", fastdt_last_error());
  std::exit(1);  // a real robot would stop safely here
}

int main(int argc, char** argv) {
  if (argc != 2) return std::fprintf(stderr, "usage: %s POLICY.fastdt\n", argv[0]), 2;

  fastdt_options options{};
  options.manual_prefill = true;  // everything runs on this thread
  options.deadline = 500e-6;
  fastdt_policy* policy;
  check(fastdt_load(argv[1], &options, &policy));
  const size_t n_obs = fastdt_get_info(policy)->n_obs, n_action = fastdt_get_info(policy)->n_action;
  Robot robot{std::vector<float>(n_obs), std::vector<float>(n_action)};

  auto tick = std::chrono::steady_clock::now();
  for (int step = 0; step < 1000; ++step) {
    std::this_thread::sleep_until(tick += 1ms);
    if (robot.sense()) {
      check(
          fastdt_act(policy, robot.obs.data(), n_obs, robot.reward, robot.action.data(), n_action));
    } else {
      check(fastdt_act_without_obs(policy, FASTDT_NO_REWARD, robot.action.data(), n_action));
    }
    robot.move();
    check(fastdt_prefill(policy));  // most of the next step's work, while the motors move
  }

  fastdt_health health;
  check(fastdt_get_health(policy, &health));
  std::printf("%" PRIu64 " steps, median %.0f us, slowest %.0f us, %" PRIu64 " over the deadline\n",
              health.steps, 1e6 * health.latency_p50, 1e6 * health.latency_max,
              health.deadline_misses);
  fastdt_free(policy);
}
