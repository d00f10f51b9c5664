// The C library's side of the benchmarks. Times are in microseconds.
//
//   c_library POLICY                prints the time of a load, and the bytes that it adds at peak
//   c_library POLICY STEPS CALLS PAUSE PERIOD SWAPS PRECISION ENVS
//                                   prints each call's time, and how late it started
//
// STEPS holds rows of floats: a reward, and each environment's observation.
#include <fastdt.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>
#include <thread>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::microseconds;

constexpr int kUntimedCalls = 50;  // they fill the window

double as_number(Clock::duration time) {
  return time / std::chrono::duration<double, std::micro>(1);
}

void check(fastdt_status status) {
  if (status == FASTDT_OK) return;
  std::fprintf(stderr, "%s\n", fastdt_last_error());
  std::_Exit(1);
}

long status_bytes(const std::string& field) {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word && word != field;);
  long kilobytes;
  status >> kilobytes;
  return 1024 * kilobytes;
}

void time_load(const char* path) {
  const long before = status_bytes("VmRSS:");
  const auto start = Clock::now();
  fastdt_policy* policy;
  check(fastdt_load(path, nullptr, &policy));
  const double time = as_number(Clock::now() - start);
  std::printf("%f %ld\n", time, status_bytes("VmHWM:") - before);
}

// It keeps the pace of fixed_rate() in test_c_library.py, or pauses as a Stopwatch does.
void time_calls(const char* path, const char* steps_path, int n_calls, microseconds pause,
                microseconds period, int n_swaps, const fastdt_options& options) {
  fastdt_policy* policy;
  check(fastdt_load(path, &options, &policy));
  const fastdt_info& info = *fastdt_get_info(policy);
  const std::size_t n_obs = info.num_envs * info.n_obs;
  std::vector<std::vector<float>> steps;
  std::ifstream file(steps_path, std::ios::binary);
  for (std::vector<float> row(1 + n_obs);
       file.read(reinterpret_cast<char*>(row.data()), row.size() * sizeof(float));) {
    steps.push_back(row);
  }
  std::vector<float> actions(info.num_envs * info.n_action);
  std::vector<double> rewards;
  std::vector<std::pair<double, double>> samples(4 * n_calls);  // no page fault while timing
  samples.clear();

  std::atomic<int> n_swapped = 0;
  std::jthread swapper;
  auto tick = Clock::now();
  for (int call = 0; std::ssize(samples) < n_calls || n_swapped < n_swaps; ++call) {
    if (call == kUntimedCalls && n_swaps > 0) {
      swapper = std::jthread([&, begin = tick] {
        for (; n_swapped < n_swaps; ++n_swapped) {
          std::this_thread::sleep_until(begin + n_calls * period * n_swapped.load() / n_swaps);
          check(fastdt_swap(policy, path));
        }
      });
    }
    const auto now = Clock::now();
    tick = period.count() ? tick + ((now - tick) / period + 1) * period : now + pause;
    std::this_thread::sleep_until(tick);
    const std::vector<float>& step = steps[call % steps.size()];
    rewards.assign(info.num_envs, step[0]);
    const fastdt_inputs inputs{.obs = &step[1], .n_obs = n_obs, .rewards = rewards.data()};
    const auto start = Clock::now();
    check(fastdt_act_batch(policy, &inputs, actions.data(), actions.size()));
    const auto end = Clock::now();
    if (call >= kUntimedCalls)
      samples.emplace_back(as_number(end - start), as_number(start - tick));
  }
  for (const auto& [time, lateness] : samples) std::printf("%f %f\n", time, lateness);
}

}  // namespace

int main(int argc, char** argv) {
  const auto number = [&](int index) { return std::atoi(argv[index]); };
  if (argc == 2) {
    time_load(argv[1]);
  } else {
    time_calls(argv[1], argv[2], number(3), microseconds(number(4)), microseconds(number(5)),
               number(6), {.num_envs = number(8), .precision = fastdt_precision(number(7))});
  }
}
