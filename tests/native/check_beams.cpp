// Attention along paths against a scalar twin, and the beam engine's threads for the sanitizers.
#include <algorithm>
#include <numeric>

#include "check.h"
#include "engine/beam_engine.h"

namespace {

using namespace fastdt;

void check_paths(const simd::Kernels& kernels, int n_heads, int head_size, bool accumulate) {
  constexpr int kNodes = 50, kRows = 5, kLongest = 35;
  const int width = n_heads * head_size, stride = width + simd::kMaxLanes;
  auto keys = random_floats(kNodes * stride), values = random_floats(kNodes * stride);
  auto queries = random_floats(kRows * stride, 0.5), mixed = random_floats(kRows * stride);
  const auto before = mixed;
  std::vector<std::vector<int>> nodes;
  std::vector<simd::Path> paths;
  for (const int length : {1, kLongest, 16, 17, 7}) {
    std::vector<int>& own = nodes.emplace_back(length);
    for (int k = 0; k < length; ++k) own[k] = k < 16 ? k : generator() % kNodes;
    paths.push_back({own.data(), length});
  }
  auto scratch = random_floats(kRows * simd::path_scores_size(kLongest), 99);
  kernels.attend_paths({{keys.data(), stride},
                        {values.data(), stride},
                        {queries.data(), stride},
                        {mixed.data(), stride},
                        paths.data(),
                        kRows,
                        n_heads,
                        head_size,
                        accumulate},
                       scratch.data());

  const int together = std::gcd(n_heads, 4);
  const auto head_of = [&](int i) { return i / (together * head_size) * together + i % together; };
  for (int row = 0; row < kRows; ++row) {
    std::vector<double> sums(width), totals(n_heads);
    for (const int node : nodes[row]) {
      std::vector<double> scores(n_heads);
      for (int i = 0; i < width; ++i) {
        scores[head_of(i)] += queries[row * stride + i] * keys[node * stride + i];
      }
      for (int head = 0; head < n_heads; ++head) totals[head] += std::exp(scores[head]);
      for (int i = 0; i < width; ++i) {
        sums[i] += std::exp(scores[head_of(i)]) * values[node * stride + i];
      }
    }
    for (int i = 0, at = row * stride; i < stride; ++i, ++at) {
      if (i >= width) expect_near(mixed[at], before[at], 0, "guard value");
      if (i >= width) continue;
      expect_near(mixed[at], accumulate * before[at] + sums[i] / totals[head_of(i)], 3e-5, "paths");
    }
  }
}

constexpr int kWidth = 128, kPerStep = 6, kStates = 3, kContext = 3, kBins = 11;

TokenProgram small_program() {
  generator.seed();
  TokenProgram program{std::make_unique<Program>(*simd::available_kernels()[0], 0)};
  Program& blocks = *program.blocks;
  const auto pack = [&](int outputs) {
    return blocks.pack(random_floats(kWidth * outputs, 0.05), random_floats(outputs, 0.1), {});
  };
  const Columns x{0, kWidth}, y{kWidth, kWidth}, wide{kWidth, 2 * kWidth};
  const Linear widen{x, wide, {pack(2 * kWidth)}, simd::Activation::kTanh, false};
  blocks.encode = {{}, kWidth};
  blocks.token = {{Append{x, x, 0}, widen, Attend{y, x, 0, 4, true}, Append{x, y, 1}}, 3 * kWidth};
  blocks.window = {{}, 3 * kWidth};
  blocks.final = {{Attend{x, y, 1, 4, false}}, 3 * kWidth};
  blocks.tokens = {x};
  blocks.outputs = y;
  blocks.n_inputs = blocks.n_kept = blocks.n_carried = kWidth;
  blocks.caches = {{4, kWidth / 4}, {4, kWidth / 4}};
  blocks.context = blocks.window_steps = kContext * kPerStep;
  blocks.sliding = true;
  blocks.n_action_tokens = 0;
  program.embeddings = blocks.keep(random_floats(kPerStep * kBins * kWidth, 0.3));
  program.positions = blocks.keep(random_floats(blocks.context * kWidth, 0.3));
  for (int dimension = 0; dimension < kPerStep; ++dimension) program.heads.push_back(pack(kBins));
  blocks.finish();
  return program;
}

// Every logit of random trees that fill the engine's limits, as prefixes wrap round their rings.
std::vector<float> plan(int n_threads) {
  constexpr int kBeams = 40, kDepth = 4;
  BeamEngine engine(small_program(), {2, 2, kBeams, kDepth * kPerStep, kPerStep}, n_threads);
  const auto below = [](int count, int limit) {
    std::vector<int> values(count);
    for (int& value : values) value = generator() % limit;
    return values;
  };
  std::vector<float> all;
  const auto room = [&](int n_rows) {
    all.resize(all.size() + n_rows * kBins);
    return &all[all.size() - n_rows * kBins];
  };
  std::int64_t held[2] = {};
  for (int turn = 0; turn < 6; ++turn) {
    std::vector<Prefix> prefixes;
    for (int env = 0; env <= turn % 2; ++env) {
      prefixes.push_back({env, held[env], below(held[env] ? kPerStep : kStates, kBins)});
      held[env] += prefixes.back().tokens.size();
    }
    int n_beams = prefixes.size();
    engine.extend_prefixes(prefixes, room(n_beams));
    for (int at = kStates; at < kStates + (turn > 3 ? kDepth : 1) * kPerStep;) {
      const int count = kBeams * prefixes.size(), n_greedy = at % kPerStep ? 0 : kStates - 1;
      std::vector<int> parents = below(count, std::exchange(n_beams, count));
      std::ranges::sort(parents);
      std::vector<std::int64_t> chosen(n_greedy * count);
      engine.extend_beams(parents, below(count, kBins), n_greedy, chosen.data(), room(count));
      at += 1 + n_greedy;
    }
  }
  return all;
}

}  // namespace

void check_beams() {
  for (const simd::Kernels* kernels : simd::available_kernels()) {
    for (const int n_heads : {1, 2, 3, 4, 6, 8}) {
      for (const int size : {1, 7, 32, 37}) check_paths(*kernels, n_heads, size, size % 2);
    }
  }
  expect_true(plan(3) == plan(1), "the beams' logits are the same");
  std::puts("beams agree");
}
