#include "program/rules.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <numeric>

#include "program/require.h"

namespace fastdt {
namespace {

bool all_within(const std::vector<double>& values, double low, double high) {
  return std::ranges::all_of(values, [&](double value) { return value >= low && value <= high; });
}

}  // namespace

std::string EpisodeRules::observation_name(int channel) const {
  int first_name = 0;
  for (const Space& space : observation_spaces) {
    const bool named = !observation_names.empty() && space.kind != Space::Kind::kImage;
    if (channel < space.size()) {
      return named ? observation_names[first_name + channel] : space.expression("obs", channel);
    }
    channel -= space.size();
    first_name += named * space.size();
  }
  return "obs";
}

std::string EpisodeRules::action_name(int channel) const {
  if (!action_names.empty()) return action_names[channel];
  return Space{.shape = action_space.shape.empty() ? std::vector{n_actions} : action_space.shape}
      .expression("action", channel);
}

std::vector<int> EpisodeRules::sensor_channels() const {
  std::vector<int> channels;
  for (int column = 0; const Space& space : observation_spaces) {
    for (int i = 0; space.kind != Space::Kind::kImage && i < space.size(); ++i)
      channels.push_back(column + i);
    column += space.size();
  }
  return channels;
}

int EpisodeRules::observation_size() const { return size_of(observation_shape); }

void EpisodeRules::check() const {
  require_valid(horizon >= 0 && horizon <= kMaxHorizon, "horizon");
  require_valid(state_size() >= 1 && n_actions >= 1 && n_actions <= kMaxValues, "sizes");
  std::int64_t n_values = 0, n_channels = 0;
  for (const Space& space : observation_spaces) {
    space.check();
    require_valid(!space.name.empty() || observation_spaces.size() == 1, "observation spaces");
    n_values += space.size();
    n_channels += space.kind == Space::Kind::kImage ? 0 : space.size();
  }
  require_valid(!observation_spaces.empty() && n_values == observation_size(),
                "observation spaces");
  action_space.check();
  const auto& choices = action_space.choices;
  const auto n_choices = std::accumulate(choices.begin(), choices.end(), std::int64_t{0});
  require_valid(
      discrete() ? n_choices == n_actions : n_choices == 0 && action_space.size() == n_actions,
      "action space");
  for (const auto* values : {&state_mean, &state_std, &state_low, &state_high}) {
    require_valid(values->size() == 1 || std::ssize(*values) == state_size(), "state units");
  }
  for (const auto* values : {&action_offset, &action_scale, &action_low, &action_high}) {
    require_valid(values->size() == 1 || std::ssize(*values) == n_actions, "action units");
  }
  require_valid(history_steps >= 1 && history_steps <= kMaxValues, "history");
  const std::int64_t n_plausible = plausible_low.size();
  require_valid((observation_names.empty() || std::ssize(observation_names) == n_channels) &&
                    (action_names.empty() || std::ssize(action_names) == n_action_channels()),
                "names");
  require_valid(
      (n_plausible == 0 || n_plausible == n_channels) && std::ssize(plausible_high) == n_plausible,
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
  const EpisodeRules rules{.observation_shape = in.integers(),
                           .observation_spaces = in.list([&] { return read_space(in); }),
                           .action_space = read_space(in),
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
