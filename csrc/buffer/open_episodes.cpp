#include "buffer/open_episodes.h"

#include <algorithm>
#include <cstring>

namespace fastdt::buffer {

void OpenEpisodes::start(std::span<const int64_t> env_ids,
                         std::span<const std::byte> observations) {
  check_observations(env_ids, observations);
  for (size_t row = 0; row < env_ids.size(); ++row) {
    if (open_.contains(env_ids[row])) close(env_ids[row], kHasFinal);
    begin(env_ids[row], &observations[row * layout_.observation_bytes()]);
  }
}

void OpenEpisodes::add(const EnvSteps& steps) {
  const int64_t rows = std::ssize(steps.env_ids);
  check_observations(steps.env_ids, steps.observations);
  check_size("actions", steps.actions.size(), rows * layout_.action_bytes());
  check_size("rewards", steps.rewards.size(), rows);
  check_size("terminated", steps.terminated.size(), rows);
  check_size("truncated", steps.truncated.size(), rows);
  for (int64_t row = 0; row < rows; ++row) check_step(steps, row);

  const int64_t frame_bytes = layout_.frame_bytes(), action_bytes = layout_.action_bytes();
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t env_id = steps.env_ids[row];
    const std::byte* observation = &steps.observations[row * layout_.observation_bytes()];
    const auto found = open_.find(env_id);
    if (found == open_.end()) {
      detector_.row_was_taken_as_reset(env_id,
                                       observation + layout_.observation_bytes() - frame_bytes);
      begin(env_id, observation);
      continue;
    }
    Open& open = found->second;
    append(open.frames, observation + layout_.observation_bytes() - frame_bytes, frame_bytes);
    append(open.actions, &steps.actions[row * action_bytes], action_bytes);
    open.rewards.push_back(steps.rewards[row]);
    if (!steps.terminated[row] && !steps.truncated[row]) continue;
    const uint8_t flags = steps.terminated[row] ? kTerminated : 0;
    if (steps.autoreset == Autoreset::kSameStep) {
      close(env_id, flags);
      begin(env_id, observation);
      continue;
    }
    // If first steps have rewards, the detector is not needed: `check_reset` then tells a step from
    // a reset by its reward.
    if (steps.autoreset == Autoreset::kUnstated && open.rewards[0] == 0) {
      const std::span frames(open.frames);
      detector_.episode_ended(env_id, frames.subspan(layout_.observation_bytes() - frame_bytes));
    }
    close(env_id, flags | kHasFinal);
  }
}

void OpenEpisodes::truncate_all() {
  while (!open_.empty()) close(open_.begin()->first, kHasFinal);
}

void OpenEpisodes::restore(State state) {
  for (const auto& [env_id, open] : state.open) {
    const int64_t length = std::ssize(open.rewards);
    check_range("an open episode's length", length, 0, max_length_);
    check_size("an open episode's frames", open.frames.size(),
               layout_.observation_bytes() + length * layout_.frame_bytes());
    check_size("an open episode's actions", open.actions.size(), length * layout_.action_bytes());
  }
  detector_.restore(std::move(state.evidence));
  open_ = std::move(state.open);
}

void OpenEpisodes::check_observations(std::span<const int64_t> env_ids,
                                      std::span<const std::byte> observations) const {
  check_size("observations", observations.size(), env_ids.size() * layout_.observation_bytes());
  std::vector<int64_t> sorted(env_ids.begin(), env_ids.end());
  std::ranges::sort(sorted);
  if (!sorted.empty() && sorted[0] < 0) refuse("env_ids holds ", sorted[0]);
  if (const auto twice = std::ranges::adjacent_find(sorted); twice != sorted.end()) {
    refuse("env_ids holds ", *twice, " more than once");
  }
  if (const BadValue bad = find_bad_frame(layout_, observations)) {
    refuse("observations of environment ", env_ids[bad.row], " has ", bad.description);
  }
}

void OpenEpisodes::check_reset(const EnvSteps& steps, int64_t row) const {
  const int64_t env_id = steps.env_ids[row];
  if (steps.autoreset == Autoreset::kSameStep) {
    refuse("environment ", env_id, " has no open episode. Pass its first observation to ",
           "start_episodes");
  }
  if (steps.rewards[row] != 0 || steps.terminated[row] || steps.truncated[row]) {
    refuse("environment ", env_id, " has no open episode, and its row is no reset: it has a ",
           "reward or an end flag. Pass each reset's observation to start_episodes or, if the ",
           "call that ends an episode also resets, pass autoreset='same_step' from the start");
  }
  const int64_t newest = (row + 1) * layout_.observation_bytes() - layout_.frame_bytes();
  if (steps.autoreset == Autoreset::kUnstated &&
      detector_.was_already_reset(env_id, &steps.observations[newest])) {
    refuse("environment ", env_id, " seems to have been reset by the call that ended its ",
           "episode, so this row could be a step or a reset. Pass autoreset='same_step' from the ",
           "start, or autoreset='next_step' if this row is the reset");
  }
}

void OpenEpisodes::check_step(const EnvSteps& steps, int64_t row) const {
  const int64_t env_id = steps.env_ids[row];
  const auto found = open_.find(env_id);
  if (found == open_.end()) return check_reset(steps, row);
  const Open& open = found->second;
  const auto report = [&](const char* array, const BadValue& bad) {
    if (!bad) return;
    refuse(array, " of environment ", env_id, ": step ", open.rewards.size(), " has ",
           bad.description);
  };
  const int64_t action_bytes = layout_.action_bytes();
  report("actions",
         find_bad_action(layout_, steps.actions.subspan(row * action_bytes, action_bytes)));
  report("rewards", find_bad_reward(steps.rewards.subspan(row, 1)));
  if (std::ssize(open.rewards) >= max_length_) {
    refuse("the episode of environment ", env_id, " is longer than the capacity of ", max_length_,
           " steps");
  }
  const bool ends = steps.terminated[row] || steps.truncated[row];
  if (ends && steps.autoreset == Autoreset::kSameStep) return;  // its observation is a new stack
  const int64_t shared = layout_.observation_bytes() - layout_.frame_bytes();
  const std::byte* observation = &steps.observations[row * layout_.observation_bytes()];
  if (std::memcmp(open.frames.data() + open.frames.size() - shared, observation, shared) != 0) {
    refuse("observations of environment ", env_id, ": step ", open.rewards.size(),
           " does not continue the stack of frames. Pass frame_stack=1 to store images whole",
           ends ? ", or autoreset='same_step' if this observation is the reset's" : "");
  }
}

void OpenEpisodes::begin(int64_t env_id, const std::byte* observation) {
  detector_.episode_began(env_id);
  open_.emplace(env_id, Open{{observation, observation + layout_.observation_bytes()}, {}, {}});
}

void OpenEpisodes::close(int64_t env_id, uint8_t flags) {
  const Open open = std::move(open_.extract(env_id).mapped());
  const int64_t length = std::ssize(open.rewards), frame_bytes = layout_.frame_bytes();
  if (length == 0) return;
  const std::byte* first = open.frames.data() + layout_.observation_bytes() - frame_bytes;
  const std::byte* final = first + length * frame_bytes;
  std::vector<std::byte> edges(open.frames.data(), first);
  append(edges, flags & kHasFinal ? final : final - frame_bytes, frame_bytes);
  on_close_({{&length, 1}, {&flags, 1}, edges, {first, final}, open.actions, open.rewards});
}

}  // namespace fastdt::buffer
