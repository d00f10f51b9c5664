#include "program/rules.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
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

std::string subscript(int index, const std::vector<int>& shape) {
  std::string text;
  for (auto side = shape.rbegin(); side != shape.rend(); index /= *side++) {
    text = std::to_string(index % *side) + (text.empty() ? "" : ", ") + text;
  }
  return shape.empty() ? "" : "[" + text + "]";
}

bool all_within(const std::vector<double>& values, double low, double high) {
  return std::ranges::all_of(values, [&](double value) { return value >= low && value <= high; });
}

}  // namespace

std::string EpisodeRules::observation_name(int channel) const {
  if (!observation_names.empty()) return observation_names[channel];
  for (const auto& [key, shape] : observation_keys) {
    if (channel < size_of(shape)) return "obs['" + key + "']" + subscript(channel, shape);
    channel -= size_of(shape);
  }
  return "obs" + subscript(channel, observation_shape);
}

std::string EpisodeRules::action_name(int channel) const {
  return action_names.empty() ? "action" + subscript(channel, {n_actions}) : action_names[channel];
}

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
  require_valid(history_steps >= 1 && history_steps <= kMaxValues, "history");
  const std::size_t n_channels = observation_size(), n_plausible = plausible_low.size();
  require_valid((observation_names.empty() || observation_names.size() == n_channels) &&
                    (action_names.empty() || std::ssize(action_names) == n_actions),
                "names");
  require_valid(
      (n_plausible == 0 || n_plausible == n_channels) && plausible_high.size() == n_plausible,
      "ranges");
  // Within these limits, usable outputs give finite actions.
  require_valid(
      all_within(action_offset, -1e12, 1e12) && all_within(action_scale, DBL_TRUE_MIN, 1e12) &&
          all_within(action_low, -INFINITY, FLT_MAX) && all_within(action_high, -FLT_MAX, INFINITY),
      "action units");
  require_valid(all_within(state_std, DBL_TRUE_MIN, DBL_MAX) &&
                    all_within({return_scale, reward_scale}, DBL_TRUE_MIN, DBL_MAX),
                "scale");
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
      .sample = in.flag(),
      .reads_returns = in.flag(),
      .target_return = in.number(),
      .history_steps = in.integer(),
      .recurrent = in.flag(),
      .observation_names = in.list([&] { return in.text(); }),
      .action_names = in.list([&] { return in.text(); }),
      .plausible_low = in.numbers(),
      .plausible_high = in.numbers()};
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
