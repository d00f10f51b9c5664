#include "engine/units.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numbers>
#include <utility>

#include "engine/engine.h"
#include "program/arena.h"

namespace fastdt {
namespace {

constexpr double kUnbounded = 1e38;  // fastdt.spec.UNBOUNDED

void broadcast(std::vector<double>& values, int size) {
  claim_memory(8. * size);
  values.resize(size, double{values[0]});
}

double clip(double value, double low, double high) { return std::min(std::max(value, low), high); }

double log_normal(double x) { return -(x * x + std::log(2 * std::numbers::pi)) / 2; }

// log(1 - tanh(x)^2), in a form that stays finite where tanh rounds to 1.
double log_tanh_slope(double x) {
  return 2 * (std::numbers::ln2 - std::abs(x) - std::log1p(std::exp(-2 * std::abs(x))));
}

}  // namespace

Units::Units(EpisodeRules rules)
    : rules_(std::move(rules)), observation_size_(rules_.observation_size()) {
  rules_.check();
  for (auto* values :
       {&rules_.state_mean, &rules_.state_std, &rules_.state_low, &rules_.state_high}) {
    broadcast(*values, rules_.state_size());
  }
  for (int first = 0; const Space& space : rules_.observation_spaces) {
    const auto own = [&](const std::vector<double>& values) {
      return std::span(values).subspan(first, space.size());
    };
    const auto clips = [&](auto& bounds) {
      return std::ranges::any_of(own(bounds), [](double x) { return std::abs(x) < kUnbounded; });
    };
    const auto varies = [&](auto& values) {
      return std::ranges::adjacent_find(own(values), std::not_equal_to()) != own(values).end();
    };
    const bool is_large = space.shape.size() > 1 && space.size() > 0;
    parts_.push_back({first, first + space.size(),
                      clips(rules_.state_low) || clips(rules_.state_high),
                      is_large && !varies(rules_.state_mean) && !varies(rules_.state_std)});
    first += space.size();
  }
  if (!rules_.plausible_low.empty()) sensor_channels_ = rules_.sensor_channels();
  if (rules_.discrete()) rules_.action_offset = {0}, rules_.action_scale = {1};
  for (auto* values :
       {&rules_.action_offset, &rules_.action_scale, &rules_.action_low, &rules_.action_high}) {
    broadcast(*values, rules_.n_actions);
  }
  for (const double deviation : rules_.state_std) state_gain_.push_back(1 / deviation);
}

bool Units::encode(const RawStep& step, float* inputs) const {
  const int n = rules_.n_actions;
  for (int i = 0; i < n; ++i) {
    inputs[i] = (step.last_action[i] - rules_.action_offset[i]) / rules_.action_scale[i];
  }
  inputs[n] = return_input(step);
  float* state = inputs + n + 1;
  if (rules_.horizon) state[observation_size_] = horizon_input(step);
  const auto encode_state = [&](const auto* values) {
    return std::ranges::all_of(parts_, [&](Part part) { return encode_part(part, values, state); });
  };
  return std::visit(encode_state, step.observation) &&
         std::all_of(inputs, state - rules_.reads_rewards, usable<float>);  // a reward may be NaN
}

float Units::return_input(const RawStep& step) const {
  if (rules_.reads_rewards) return step.reward;
  const double left = rules_.delayed_rewards ? step.target : step.return_to_go;
  const double scaled = clip(left, rules_.return_low, rules_.return_high) / rules_.return_scale;
  return rules_.whole_returns ? std::trunc(scaled) : scaled;
}

// The steps left, the coming one included, in the units of the state's last value.
float Units::horizon_input(const RawStep& step) const {
  const int i = observation_size_;
  const auto elapsed = rules_.horizon_restarts ? step.timestep % step.horizon : step.timestep;
  const double left = std::max<std::int64_t>(step.horizon - elapsed, 1);
  return (clip(left, rules_.state_low[i], rules_.state_high[i]) - rules_.state_mean[i]) *
         state_gain_[i];
}

template <typename Value>
bool Units::encode_part(Part part, const Value* __restrict observation,
                        float* __restrict state) const {
  const double *mean = rules_.state_mean.data(), *gain = state_gain_.data();
  int n_bad = 0;  // counting has no early exit, so the loops vectorise
  if (part.clips) {
    const double *low = rules_.state_low.data(), *high = rules_.state_high.data();
    for (int i = part.first; i < part.end; ++i) {
      const double given = observation[i];
      // The last term is NaN for an infinite value, which clipping must not hide.
      state[i] = (clip(given, low[i], high[i]) - mean[i]) * gain[i] + (given - given);
      n_bad += !usable(state[i]);
    }
  } else if (part.uniform) {  // as arrays, these would be two more images to read
    using Wide = std::common_type_t<Value, float>;
    const Wide shift = mean[part.first], scale = gain[part.first];
    for (int i = part.first; i < part.end; ++i) {
      state[i] = (observation[i] - shift) * scale;
      n_bad += !usable(state[i]);
    }
  } else {
    for (int i = part.first; i < part.end; ++i) {
      state[i] = (observation[i] - mean[i]) * gain[i];
      n_bad += !usable(state[i]);
    }
  }
  return n_bad == 0;
}

bool Units::count_out_of_range(Observation observation,
                               std::span<Relaxed<std::uint64_t>> counts) const {
  const std::span<const double> low = rules_.plausible_low, high = rules_.plausible_high;
  const auto count = [&](const auto* values) {
    bool any = false;
    for (std::size_t i = 0; i < low.size(); ++i) {
      const int channel = sensor_channels_[i];
      if (values[channel] >= low[i] && values[channel] <= high[i]) [[likely]]
        continue;
      counts[channel] += 1;
      any = true;
    }
    return any;
  };
  return std::visit(count, observation);
}

void Units::choose(const float* logits, const double* mask, std::mt19937_64* generator,
                   std::int64_t* action, double* fed_back, float* distribution) const {
  const Space& space = rules_.action_space;
  std::fill_n(fed_back, rules_.n_actions, 0.);
  for (int first = 0, value = 0; first < rules_.n_actions; first += space.choices[value++]) {
    int choice = first;
    float best = -INFINITY;
    for (int i = first; i < first + space.choices[value]; ++i) {
      float score = logits[i];
      // The largest logit after adding Gumbel noise is a draw from the softmax.
      if (generator) score += std::extreme_value_distribution<double>()(*generator);
      if ((!mask || mask[i]) && (score > best || best == -INFINITY)) best = score, choice = i;
      distribution[i] = !mask || mask[i] ? logits[i] : -INFINITY;
    }
    fed_back[choice] = 1;
    action[value] = space.start[value] + choice - first;
  }
  std::copy_n(fed_back, rules_.n_actions, distribution + rules_.n_actions);
}

void Units::decode(const float* outputs, std::mt19937_64* generator, float* action,
                   double* fed_back, float* distribution) const {
  const int n = rules_.n_actions;
  double log_density = rules_.head == Head::kGaussian ? 0 : NAN;
  for (int i = 0; i < n; ++i) {
    float value = outputs[i];
    if (rules_.head == Head::kGaussian) {
      const double log_std = -5 + 3.5 * (std::tanh(outputs[n + i]) + 1);
      const double deviation = std::exp(log_std);
      const double noise = generator ? std::normal_distribution<double>()(*generator) : 0;
      distribution[i] = value, distribution[n + i] = deviation;
      value += deviation * noise;
      log_density +=
          log_normal(noise) - log_std - log_tanh_slope(value) - std::log(rules_.action_scale[i]);
    }
    if (rules_.head != Head::kLinear) value = std::tanh(value);
    const double unclipped = rules_.action_offset[i] + rules_.action_scale[i] * value;
    const double clipped = clip(unclipped, rules_.action_low[i], rules_.action_high[i]);
    action[i] = clipped;
    fed_back[i] = rules_.feed_back_clipped ? clipped : unclipped;
  }
  distribution[2 * n] = log_density;
}

double Units::predict_reward(const float* outputs, const double* action, double* slopes) const {
  const int n = rules_.n_actions;
  if (!rules_.reward_head) {
    std::fill_n(slopes, n, 0.);
    return 0;
  }
  const float* head = outputs + rules_.n_action_outputs();  // the slopes, and then the intercept
  double reward = rules_.reward_scale * head[n];
  for (int i = 0; i < n; ++i) {
    slopes[i] = rules_.reward_scale * head[i] / rules_.action_scale[i];
    reward += slopes[i] * (action[i] - rules_.action_offset[i]);
  }
  return reward;
}

}  // namespace fastdt
