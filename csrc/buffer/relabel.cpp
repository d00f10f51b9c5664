#include "buffer/relabel.h"

#include <cmath>

namespace fastdt::buffer {
namespace {

constexpr int64_t kMaxPendingValues = int64_t{1} << 28;

void write_tail(const PendingRewards& rule, const PendingRewards::Tail& tail, const float* rewards,
                const Batch& batch) {
  std::copy_n(rewards, tail.window_steps, &batch.rewards[tail.slot]);
  if (batch.returns_to_go.empty()) return;
  double to_go = 0;
  for (int64_t i = tail.steps - 1; i >= 0; --i) {
    to_go = rewards[i] + rule.discount * to_go;
    if (i < tail.window_steps) batch.returns_to_go[tail.slot + i] = to_go * rule.return_factor;
  }
}

}  // namespace

void PendingRewards::finish(std::span<const float> rewards, const Batch& batch) const {
  check_size("the reward function's result", rewards.size(), steps);
  check_size("rewards", batch.rewards.size(), slots);
  if (!batch.returns_to_go.empty()) check_size("returns_to_go", batch.returns_to_go.size(), slots);
  if (const BadValue bad = find_bad_reward(rewards)) {
    refuse("the reward function returned ", bad.description);
  }
  const float* next = rewards.data();
  for (const Tail& tail : tails) {
    write_tail(*this, tail, next, batch);
    next += tail.steps;
  }
}

Relabeller::Relabeller(const Ring& ring, const Request& request, double return_factor)
    : ring_(ring), hindsight_(*request.hindsight), transitions_(request.transitions) {
  const int64_t columns = ring.layout().frame_size, size = hindsight_.goal_size;
  if (ring.layout().images) refuse("goals cannot be relabelled in image observations");
  if (ring.return_rule().delayed) refuse("goals cannot be relabelled with delayed_rewards");
  check_range("a goal's size", size, 1, columns);
  check_range("the achieved goal's column", hindsight_.achieved_column, 0, columns - size);
  check_range("the desired goal's column", hindsight_.desired_column, 0, columns - size);
  const auto offset_of = [&](int64_t column) {
    const int64_t offset = ring.layout().floats_before(column);
    if (ring.layout().floats_before(column + size) != offset + size) {
      refuse("goals cannot be relabelled in image observations");
    }
    return offset;
  };
  achieved_offset_ = offset_of(hindsight_.achieved_column);
  desired_offset_ = offset_of(hindsight_.desired_column);
  pending_.slots = request.slots();
  pending_.discount = ring.return_rule().discount;
  pending_.return_factor = return_factor;
}

double Relabeller::squared_distance(const float* a, const float* b) const {
  double sum = 0;
  for (int64_t i = 0; i < hindsight_.goal_size; ++i) {
    const double gap = static_cast<double>(a[i]) - b[i];
    sum += gap * gap;
  }
  return sum;
}

bool Relabeller::reached(const float* a, const float* b) const {
  return squared_distance(a, b) <= hindsight_.tolerance * hindsight_.tolerance;
}

template <typename Visit>
void Relabeller::for_each_outcome(const Window& window, Visit visit) const {
  const Episode& episode = *window.episode;
  const int64_t last = transitions_ ? window.first + 1 : window.end;
  const int64_t in_ring = std::min(last, episode.length - 1) - window.first;
  const int64_t stride = ring_.layout().frame_bytes() / 4;
  bool more = true;
  ring_.frames().for_each_run<const float>(episode.start + window.first + 1, in_ring,
                                           [&](const float* rows, int64_t n, int64_t) {
                                             for (int64_t i = 0; i < n && more; ++i) {
                                               more = visit(rows + i * stride + achieved_offset_);
                                             }
                                           });
  if (more && last == episode.length) visit(achieved(episode, last));
}

void Relabeller::end_at_goal(Window& window) const {
  if (!hindsight_.ends_episode) return;
  const float* target = goal(window);
  int64_t end = window.first;
  bool found = false;
  for_each_outcome(window, [&](const float* outcome) {
    ++end;
    found = reached(outcome, target);
    return !found;
  });
  if (found) {
    window.end = end;
    window.steps = std::min(window.steps, end - window.first);
    window.terminated = true;
  } else if (window.terminated) {
    // If the episode ended by reaching its original goal, it would have gone on under the new goal.
    const float* original = observation(*window.episode, window.end - 1) + desired_offset_;
    window.terminated = !reached(achieved(*window.episode, window.end), original);
  }
}

void Relabeller::write_rewards(const Window& window, int64_t slot, const Batch& batch) {
  const PendingRewards::Tail tail{slot, window.steps, transitions_ ? 1 : window.end - window.first};
  const float* target = goal(window);
  const int64_t size = hindsight_.goal_size;
  if (hindsight_.reward == GoalReward::kCaller) {
    pending_.steps += tail.steps;
    if (pending_.steps > kMaxPendingValues / size) {
      refuse("the reward function would get over ", kMaxPendingValues, " values: sample less");
    }
    pending_.tails.push_back(tail);
    int64_t next = std::ssize(pending_.achieved);
    pending_.achieved.resize(pending_.steps * size);
    pending_.desired.resize(pending_.steps * size);
    for_each_outcome(window, [&](const float* outcome) {
      for (int64_t i = 0; i < size; ++i, ++next) {
        pending_.achieved[next] = outcome[i], pending_.desired[next] = target[i];
      }
      return true;
    });
    return;
  }
  if (std::ssize(rewards_) < tail.steps) rewards_.resize(tail.steps);
  float* next = rewards_.data();
  const bool dense = hindsight_.reward == GoalReward::kDense;
  const float missed = hindsight_.reward == GoalReward::kSparse ? -1 : 0;
  for_each_outcome(window, [&](const float* outcome) {
    *next++ =
        dense ? -std::sqrt(squared_distance(outcome, target)) : missed + reached(outcome, target);
    return true;
  });
  write_tail(pending_, tail, rewards_.data(), batch);
}

}  // namespace fastdt::buffer
