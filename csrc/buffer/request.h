// What a caller asks of the sampler, and where the answer goes.
#pragma once

#include <optional>

#include "buffer/episodes.h"

namespace fastdt::buffer {

inline constexpr int64_t kMaxSlots = int64_t{1} << 28;  // batch size times context

enum class Anchor {
  kStart,  // the drawn step is the window's first, so short windows end episodes
  kEnd,    // it is the last, so short windows begin episodes
  kFull,   // it is the first, unless the window must move back to be full
};

enum class GoalStrategy { kFinal, kFuture, kEpisode };

enum class GoalReward {
  kSparse,   // 0 at the goal, else -1
  kSuccess,  // 1 at the goal, else 0
  kDense,    // minus the distance
  kCaller,   // see PendingRewards
};

struct Hindsight {
  GoalStrategy strategy;
  double probability;
  int64_t achieved_column, desired_column, goal_size;
  GoalReward reward;
  double tolerance;
  bool ends_episode;
};

struct Request {
  int64_t batch_size;
  int64_t context = 1;
  bool transitions = false;  // single steps with their successors, rather than windows
  bool by_length = true;     // otherwise all episodes are equally likely
  Anchor anchor = Anchor::kStart;
  bool pad_left = true;
  bool normalize = true;
  int64_t max_horizon = 0;  // if positive, horizons are redrawn up to this
  std::optional<Hindsight> hindsight = std::nullopt;
  // If there are any, each row's step is this one, counted from the oldest, and is not drawn.
  std::span<const int64_t> given_steps = {};

  int64_t slots() const { return batch_size * context; }
};

// Each array is [batch_size, context, ...]. Padding is zero.
struct Batch {
  std::span<std::byte> observations;  // float32, or uint8 for images that are not normalised
  std::span<std::byte> actions;       // float32, or int64 if discrete
  std::span<float> rewards;
  std::span<int64_t> horizons;
  // Windows only.
  std::span<float> returns_to_go;
  std::span<int64_t> timesteps;
  std::span<uint8_t> mask;
  // Transitions only.
  std::span<std::byte> next_observations;
  std::span<uint8_t> terminated, truncated;
};

}  // namespace fastdt::buffer
