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

}  // namespace fastdt
