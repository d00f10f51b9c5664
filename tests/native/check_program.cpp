// Acts from the bytes of a program and its rules, with no Python, and refuses them when damaged.
#include <fstream>
#include <iterator>

#include "check.h"
#include "engine/cpu_engine.h"
#include "engine/episodes.h"
#include "program/reader.h"

namespace {

using namespace fastdt;

constexpr int kSteps = 8;

// The actions for observations that are all ones.
std::vector<float> play(const std::vector<char>& bytes) {
  auto program = read_program(std::as_bytes(std::span(bytes)), *simd::available_kernels()[0],
                              Precision::kFloat32);
  if (!program->rules || program->rules->discrete()) throw std::invalid_argument("not a policy");
  const EpisodeRules rules = *program->rules;
  CpuEngine engine(std::move(program), 1, 1, false);
  EpisodeTracker episodes(rules, 1);
  const double target = 1;
  episodes.reset(1, nullptr, &target);
  const std::vector<float> observation(rules.observation_size(), 1);
  std::vector<float> actions(kSteps * rules.n_actions);
  for (int step = 0; step < kSteps; ++step) {
    episodes.act({.n_rows = 1,
                  .observations = observation.data(),
                  .actions = &actions[step * rules.n_actions]},
                 engine);
  }
  return actions;
}

}  // namespace

void check_program(const char* path) {
  std::ifstream file(path, std::ios::binary);
  const std::vector<char> bytes{std::istreambuf_iterator<char>(file), {}};
  std::printf("actions");
  for (const float action : play(bytes)) std::printf(" %.7f", action);
  std::puts("");

  limit_memory(64e6);
  int n_refused = 0;
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<char> damaged = bytes;
    // Sizes and indices are the words whose third byte is zero, unlike nearly all weights.
    std::size_t word;
    do word = generator() % (bytes.size() / 4) * 4;
    while (bytes[word + 2] != 0);
    damaged[word + generator() % 3 / 2] ^= 1 << generator() % 8;
    try {
      play(damaged);
    } catch (const std::logic_error&) {
      ++n_refused;
    }
  }
  expect_near(n_refused > 0, true, 0, "damaged programs are refused");
}
