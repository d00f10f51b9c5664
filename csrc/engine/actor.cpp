#include "engine/actor.h"

#include <algorithm>
#include <climits>
#include <functional>
#include <thread>
#include <utility>

namespace fastdt {
namespace {

constexpr int kMostSlowRounds = 8;

void require(bool condition, const std::string& problem) {
  if (!condition) throw SwapError("cannot swap: " + problem);
}

void check_names(const EpisodeRules& next, const EpisodeRules& earlier) {
  const auto agree = [](const auto& names, const auto& others) {
    return names.empty() || others.empty() || names == others;
  };
  require(agree(next.observation_names, earlier.observation_names) &&
              agree(next.action_names, earlier.action_names),
          "the new model's channels have other names, or another order");
}

EpisodeRules checked(EpisodeRules rules, int num_envs) {
  if (num_envs < 1) throw std::invalid_argument("num_envs must be at least 1");
  rules.check();
  return rules;
}

}  // namespace

Actor::Actor(EpisodeRules given, std::shared_ptr<Engine> engine, int num_envs, double deadline)
    : rules(checked(std::move(given), num_envs)),
      health(rules.observation_size(), deadline),
      episodes_(rules, num_envs),
      buffer_(episodes_.history().buffer()) {
  models_.push_back(std::make_unique<Model>(rules, std::move(engine), num_envs));
  newest_ = in_use_ = models_.back().get();
}

Model& Actor::newest_model() {
  Model* model = newest_;
  if (model == in_use_) return *model;
  // Until `in_use_` names the model, a second swap could free it. So look again afterwards.
  for (in_use_ = model; model != newest_; in_use_ = model) model = newest_;
  model->replay(episodes_.history(), buffer_);
  health.swaps += 1;
  return *model;
}

void Actor::act(const ActCall& call) {
  const BusyFlag::Guard guard(busy_);
  episodes_.act(call, newest_model(), health);
}

void Actor::reset(int n_rows, const std::int64_t* env_ids, const double* targets,
                  const double* horizons) {
  const BusyFlag::Guard guard(busy_);
  episodes_.reset(newest_model(), n_rows, env_ids, targets, horizons);
}

void Actor::prepare() {
  const BusyFlag::Guard guard(busy_);
  newest_model().engine->prepare();
}

void Actor::warm_up() {
  const BusyFlag::Guard guard(busy_);
  newest_model().warm_up();
}

void Actor::restart(std::uint64_t seed) {
  const BusyFlag::Guard guard(busy_);
  episodes_.restart();
  episodes_.reseed(seed);
  health.clear();
}

void Actor::reseed(std::uint64_t seed) {
  const BusyFlag::Guard guard(busy_);
  episodes_.reseed(seed);
}

std::string Actor::save() {
  const BusyFlag::Guard guard(busy_);
  return episodes_.save(newest_model());
}

void Actor::restore(Bytes state) {
  const BusyFlag::Guard guard(busy_);
  episodes_.restore(state, newest_model());
}

std::vector<float> Actor::distributions() {
  const BusyFlag::Guard guard(busy_);
  std::vector<float> all;
  for (int env = 0; env < num_envs(); ++env) {
    std::ranges::copy(episodes_.distribution(env), std::back_inserter(all));
  }
  return all;
}

std::vector<float> Actor::window(int env) {
  if (env < 0 || env >= num_envs()) throw std::invalid_argument("there is no such environment");
  const BusyFlag::Guard guard(busy_);
  return episodes_.window(env, newest_model());
}

void Actor::check_swap(const EpisodeRules& next) const {
  require(!rules.reads_rewards && !next.reads_rewards,
          "a Trajectory Transformer follows a plan that only it can have made");
  require(
      !next.recurrent,
      "the new model has an LSTM, whose state depends on every step of an episode, and only the "
      "last steps are kept");
  require(std::ranges::equal(next.observation_spaces, rules.observation_spaces,
                             std::mem_fn(&Space::has_values_of)),
          "the new model's observations have another shape or other keys");
  require(next.action_space.has_values_of(rules.action_space), "the new model has other actions");
  check_names(next, rules);
  require((next.horizon > 0) == (rules.horizon > 0), "only one of the models reads a horizon");
  require(rules.reads_returns || !next.reads_returns,
          "the new model reads a return-to-go, and these episodes have no target");
  require(!rules.sample || next.gives_distribution(),
          "this policy samples its actions, and the new model gives no distribution");
  require(next.history_steps <= rules.history_steps,
          "the new model looks back " + std::to_string(next.history_steps) +
              " steps, and this policy keeps " + std::to_string(rules.history_steps));
}

void Actor::swap(EpisodeRules next, std::shared_ptr<Engine> engine) {
  check_swap(next);
  next.sample = rules.sample;
  auto model = std::make_unique<Model>(std::move(next), std::move(engine), num_envs());
  require(model->warm_up(), "the new model's output overflows");

  const BusyFlag::Guard guard(swapping_, /*wait=*/true);
  check_names(model->rules(), models_.back()->rules());
  History::Buffer buffer = episodes_.history().buffer();
  // The episodes go on meanwhile, so the replay repeats until it finds no new step. It gives up
  // after a few rounds that do not shorten the backlog by a tenth.
  std::int64_t before = INT_MAX;
  for (int n_slow_rounds = 0; n_slow_rounds < kMostSlowRounds;) {
    const bool was_idle = !busy_.is_held();
    const std::int64_t behind = model->replay(episodes_.history(), buffer);
    model->engine->prepare();
    if (behind == 0 && was_idle && !busy_.is_held()) break;
    // If a step is under way, it would leave the next call a whole window to compute.
    if (behind == 0) std::this_thread::sleep_for(std::chrono::microseconds(100));
    n_slow_rounds += behind == 0 || 10 * behind > 9 * std::exchange(before, behind);
  }
  models_.back()->engine->retire();
  newest_ = models_.emplace_back(std::move(model)).get();
  std::erase_if(models_, [this, in_use = in_use_.load()](const std::unique_ptr<Model>& each) {
    return each.get() != in_use && each.get() != newest_;
  });
}

}  // namespace fastdt
