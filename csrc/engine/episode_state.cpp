// Copies an EpisodeTracker's state to bytes and back, so that a policy can move to another process.
// The engine's caches are left out, and rebuilt from the history: their layout depends on the
// processor.
#include <cstring>
#include <stdexcept>

#include "engine/episodes.h"

namespace fastdt {
namespace {

struct Writer {
  void copy(const void* data, std::size_t size) {
    bytes.append(static_cast<const char*>(data), size);
  }
  std::string bytes;
};

struct Reader {
  Bytes take(std::size_t size) {
    require_valid(size <= rest.size(), "state");
    return std::exchange(rest, rest.subspan(size)).first(size);
  }
  void copy(void* data, std::size_t size) {
    std::ranges::copy(take(size), static_cast<std::byte*>(data));
  }
  Bytes rest;
};

template <typename T>
T copied(auto& archive, T value) {
  archive.copy(&value, sizeof value);
  return value;
}

}  // namespace

// All but the history. The archive either reads or writes each value.
template <typename Archive>
void EpisodeTracker::transfer(Archive& archive, Model& model) {
  const auto copy_all = [&](auto&& values) {
    archive.copy(values.data(), std::span(values).size_bytes());
  };
  for (int id = 0; Env& env : envs_) {
    env.timestep = copied<std::int64_t>(archive, env.timestep);
    env.target = copied<double>(archive, env.target);
    env.return_to_go = copied<double>(archive, env.return_to_go);
    env.return_left = copied(archive, env.return_left);
    env.predicted_reward = copied(archive, env.predicted_reward);
    env.horizon = copied(archive, env.horizon);
    require_valid(env.timestep >= 0 && (env.horizon > 0) == (rules_.horizon > 0), "state");
    if (model.rules().recurrent && env.timestep > 0) {
      const std::span<float> state = model.engine->recurrent_state(id, env.timestep - 1);
      if (state.empty()) {
        throw std::invalid_argument(
            "in the middle of an episode, an LSTM can be copied only with device='cpu'");
      }
      copy_all(state);
    }
    ++id;
  }
  copy_all(last_actions_);
  copy_all(reward_slopes_);
  copy_all(distributions_);
  copy_all(generators_);
}

std::string EpisodeTracker::save(Model& model) {
  Writer writer;
  for (int env = 0; env < num_envs(); ++env) {
    const int n_steps = std::min<std::int64_t>(history_.n_kept, envs_[env].timestep);
    const auto [first, end] = history_.newest(env, n_steps);
    copied(writer, end - first);
    for (std::int64_t index = first; index < end; ++index) {
      history_.read(env, index, buffer_);
      const Bytes step = history_.bytes_of(buffer_);
      writer.copy(step.data(), copied(writer, step.size()));
    }
  }
  transfer(writer, model);
  return std::move(writer.bytes);
}

void EpisodeTracker::restore(Bytes state, Model& model) {
  Reader reader{state};
  for (int env = 0; env < num_envs(); ++env) {
    for (auto n_steps = copied<std::int64_t>(reader, 0); n_steps > 0; --n_steps) {
      const RawStep step = history_.step_from(reader.take(copied<std::size_t>(reader, 0)), buffer_);
      require_valid(step.timestep >= 0 && (step.horizon > 0) == (rules_.horizon > 0), "state");
      history_.append(env, step);
    }
  }
  model.replay(history_, buffer_);
  transfer(reader, model);
  require_valid(reader.rest.empty(), "state");
  model.engine->prepare();
}

}  // namespace fastdt
