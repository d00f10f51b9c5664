#include "program/rules.h"

#include <cstdint>

#include "program/require.h"

namespace fastdt {
namespace {

constexpr int kMaxValues = 1 << 28;

int size_of(const std::vector<int>& shape) {
  std::int64_t size = 1;
  for (const int side : shape) require_valid(side >= 0 && (size *= side) <= kMaxValues, "shape");
  return size;
}

}  // namespace

int EpisodeRules::observation_size() const { return size_of(observation_shape); }

void EpisodeRules::check() const {
  require_valid(horizon >= 0 && horizon <= kMaxHorizon, "horizon");
  require_valid(state_size() >= 1 && n_actions >= 1 && n_actions <= kMaxValues, "sizes");
  std::int64_t n_keyed = 0;
  for (const ObservationKey& key : observation_keys) n_keyed += size_of(key.shape);
  require_valid(observation_keys.empty() || n_keyed == observation_size(), "observation keys");
  for (const auto* values : {&state_mean, &state_std, &state_low, &state_high}) {
    require_valid(values->size() == 1 || std::ssize(*values) == state_size(), "state units");
  }
  for (const auto* values : {&action_offset, &action_scale, &action_low, &action_high}) {
    require_valid(values->size() == 1 || std::ssize(*values) == n_actions, "action units");
  }
}

// In braces, C++ evaluates a list from left to right, which is the order of the fields.
EpisodeRules read_rules(Stream& in) {
  const EpisodeRules rules{
      .observation_shape = in.integers(),
      .observation_keys = in.list([&] { return ObservationKey{in.text(), in.integers()}; }),
      .n_actions = in.integer(),
      .head = in.choice(Head::kCategorical),
      .reward_head = in.flag(),
      .reads_rewards = in.flag(),
      .state_mean = in.numbers(),
      .state_std = in.numbers(),
      .state_low = in.numbers(),
      .state_high = in.numbers(),
      .horizon = in.integer(),
      .horizon_restarts = in.flag(),
      .return_scale = in.number(),
      .return_low = in.number(),
      .return_high = in.number(),
      .reward_scale = in.number(),
      .whole_returns = in.flag(),
      .delayed_rewards = in.flag(),
      .action_offset = in.numbers(),
      .action_scale = in.numbers(),
      .action_low = in.numbers(),
      .action_high = in.numbers(),
      .feed_back_clipped = in.flag(),
      .sample = in.flag()};
  rules.check();
  return rules;
}

EpisodeRules read_rules(Bytes bytes) {
  Stream in(bytes);
  EpisodeRules rules = read_rules(in);
  in.expect_end();
  return rules;
}

}  // namespace fastdt
