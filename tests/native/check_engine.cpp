// The engine's threads, for the sanitizers to watch, and the promise that a step allocates nothing.
#include <atomic>
#include <numeric>

#include "check.h"
#include "engine/actor.h"
#include "engine/cpu_engine.h"
#include "engine/step_windows.h"

namespace {

using namespace fastdt;

std::atomic<long> n_allocations = 0;

constexpr int kWidth = 128, kInputs = 8, kActions = 2, kEnvs = 12, kContext = 5;

// Two layers of attention, with a product between them that is large enough for threads to share.
std::unique_ptr<Program> small_program(int context = kContext) {
  generator.seed();
  auto program = std::make_unique<Program>(*simd::available_kernels()[0], 0);
  const auto linear = [&](Columns source, Columns target) {
    const auto weight = random_floats(source.width * target.width, 0.5 / std::sqrt(source.width));
    const auto packed = program->pack(weight, random_floats(target.width, 0.1), {});
    return Linear{source, target, {packed}, simd::Activation::kTanh, false};
  };
  const Columns x{0, kWidth}, y{kWidth, kWidth}, wide{kWidth, 2 * kWidth};
  program->tokens = {y, y, y};
  program->outputs = {0, kActions};
  program->encode = {{linear({0, kInputs}, y)}, 2 * kWidth};
  program->token = {{Append{x, x, 0}}, 3 * kWidth};
  program->window = {{Attend{x, y, 0, 2, false}, linear(y, x), linear(x, wide), Append{x, y, 1}},
                     3 * kWidth};
  program->final = {{Attend{x, y, 1, 2, false}, linear(y, program->outputs)}, 2 * kWidth};
  program->n_inputs = kInputs;
  program->n_kept = program->n_carried = kWidth;
  program->caches = {{2, kWidth / 2}, {2, kWidth / 2}};
  program->context = program->window_steps = context;
  program->sliding = false;
  return program;
}

std::vector<float> play(int n_threads, bool background) {
  using namespace std::chrono_literals;
  constexpr int kSteps = 60;
  auto program = small_program();
  program->finish();
  const auto engine = std::make_shared<CpuEngine>(std::move(program), kEnvs, n_threads,
                                                  background_of(background, false));
  const EpisodeRules rules{.observation_shape = {kInputs - kActions - 1},
                           .observation_spaces = {{.shape = {kInputs - kActions - 1}}},
                           .action_space = {.shape = {kActions}},
                           .n_actions = kActions,
                           .head = Head::kTanh,
                           .state_mean = {0},
                           .state_std = {1},
                           .state_low = {-9},
                           .state_high = {9},
                           .return_scale = 1,
                           .return_low = -9,
                           .return_high = 9,
                           .reward_scale = 1,
                           .action_offset = {0},
                           .action_scale = {1},
                           .action_low = {-1},
                           .action_high = {1},
                           .target_return = 1,
                           .history_steps = kContext};
  Actor actor(rules, engine, kEnvs, /*deadline=*/0);
  const auto observations = random_floats(kSteps * kEnvs * kInputs);
  std::vector<float> actions(kSteps * kEnvs * kActions);
  std::vector<std::int64_t> ids(kEnvs);
  std::iota(ids.begin(), ids.end(), 0);
  std::vector<double> first(kEnvs);

  const long allocated = n_allocations;
  for (int step = 0; step < kSteps; ++step) {
    std::ranges::shuffle(ids, generator);
    for (double& flag : first) flag = generator() % 20 == 0;
    actor.act({.n_rows = step % 3 ? kEnvs : 1,
               .observations = &observations[step * kEnvs * kInputs],
               .env_ids = ids.data(),
               .first = first.data(),
               .actions = &actions[step * kEnvs * kActions]});
    // The pauses are erratic at first, and then steady, so that the worker sets its timer.
    std::this_thread::sleep_for(step < kSteps - 10 ? generator() % 4 * 300us : 20ms);
  }
  expect_near(n_allocations, allocated, 0, "allocations in a step");
  return actions;
}

// Windows that fill, slide and jump, in batches of changing size.
std::vector<float> play_windows(int n_threads) {
  constexpr int kLongest = 23, kRows = 4, kCalls = 50, kState = kInputs - kActions - 1;
  auto program = small_program(kLongest);
  // Each token must have embedding columns of its own, and the caches belong to the window.
  program->encode = {{}, 4 * kWidth};
  for (int i = 0; const Columns source : {Columns{0, kActions}, {kActions, 1}, {3, kState}}) {
    program->tokens[i] = {(i + 1) * kWidth, kWidth};
    const auto weights =
        program->pack(random_floats(source.width * kWidth), random_floats(kWidth), {});
    program->encode.ops.push_back(
        Linear{source, program->tokens[i++], {weights}, simd::Activation::kTanh, false});
  }
  program->window.ops.insert(program->window.ops.begin(), program->token.ops[0]);
  program->token.ops.clear();
  program->finish();
  StepWindows engine(std::move(program), kActions, n_threads);

  const auto values = random_floats((kCalls + kRows * kLongest) * kState);
  std::vector<float> outputs;
  for (int call = 0; call < kCalls; ++call) {
    const int n_steps = std::min(call + 1, kLongest), first = call + 1 - n_steps;
    const int n_rows = call < 35 ? 1 + call / 30 * (kRows - 1) : 1 + call % 2;
    const OutputSelection selection{call < 28, call < 33, call > 44};
    const std::size_t end = outputs.size();
    outputs.resize(end + n_rows * (selection.newest_only ? 1 : n_steps) * selection.per_step() *
                             kActions);
    const bool usable =
        engine.run({n_rows, n_steps, &values[first], &values[first * kState],
                    &values[first * kActions], nullptr, nullptr, selection, &outputs[end]});
    expect_true(usable, "a window is accepted");
    std::this_thread::sleep_for(std::chrono::microseconds(generator() % 4 * 300));
  }
  return outputs;
}

}  // namespace

void* operator new(std::size_t size) {
  ++n_allocations;
  return std::malloc(size);
}
void operator delete(void* block) noexcept { std::free(block); }
void operator delete(void* block, std::size_t) noexcept { std::free(block); }

void check_engine() {
  const auto expected = play(1, false);
  expect_true(n_allocations > 0, "allocations are counted");
  for (const int n_threads : {1, 2, 4}) {
    const auto actions = play(n_threads, true);
    for (std::size_t i = 0; i < actions.size(); ++i)
      expect_near(actions[i], expected[i], 1e-5, "action");
  }
  const auto outputs = play_windows(1);
  for (const int n_threads : {2, 4}) {
    expect_true(play_windows(n_threads) == outputs, "the windows' outputs are the same");
  }
  std::puts("threads agree");
}

int main(int n_arguments, char** arguments) {
  check_buffer();
  check_kernels();
  check_training();
  check_beams();
  check_engine();
  for (int i = 1; i < n_arguments; ++i) check_program(arguments[i]);
}
