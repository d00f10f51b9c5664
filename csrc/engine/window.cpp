#include "engine/window.h"

#include <algorithm>
#include <cstring>

namespace fastdt {

Window::Window(int per_step, Positions positions, std::span<std::int64_t> timesteps)
    : per_step_(per_step),
      positions_(positions),
      timesteps_(timesteps),
      tokens_(timesteps.size() * per_step),
      full_length_(timesteps.size()) {
  for (int slot = 0; Token& token : tokens_) token.slot = slot++;
}

bool Window::holds(int index, const GivenStep& step) const {
  if (index >= n_tokens_) return false;
  if (positions_.own_timestep && timesteps_[index / per_step_] != step.timestep) return false;
  const std::span<const float> input = step.inputs[index % per_step_];
  return std::memcmp(tokens_[index].input.data(), input.data(), input.size_bytes()) == 0;
}

// The first given token in [from, end) that is not the one held `shift` places later.
int Window::n_matching(std::span<const GivenStep> steps, int from, int end, int shift) const {
  while (from < end && holds(from + shift, steps[from / per_step_])) ++from;
  return from;
}

void Window::drop(int step) {
  const auto first = tokens_.begin() + step * per_step_;
  std::rotate(first, first + per_step_, tokens_.begin() + n_held_steps() * per_step_);
  std::shift_left(timesteps_.begin() + step, timesteps_.begin() + n_held_steps(), 1);
  n_tokens_ -= per_step_;
  n_cached = std::min(n_cached, step * per_step_);
}

void Window::end_at(int n_steps, std::int64_t newest) {
  if ((positions_.window_length && n_steps != n_steps_) ||
      (positions_.newest_timestep && newest != newest_)) {
    n_cached = 0;
  }
  n_steps_ = n_steps;
  timesteps_[n_steps - 1] = newest_ = newest;
}

void Window::become(std::span<const GivenStep> steps, int n_tokens, std::vector<int>& unseen) {
  const int n_steps = steps.size();
  int n_same = n_matching(steps, 0, n_tokens, 0);
  if (n_steps == n_held_steps() && n_same < n_settled()) {  // perhaps a slide, unforeseen
    const int step = n_same / per_step_, end = n_settled() - per_step_;
    if (step + 1 < n_steps && n_matching(steps, step * per_step_, end, per_step_) == end) {
      full_length_ = n_steps;
      drop(leaving_step_ = step);
      n_same = end;
    }
  }
  continued_ = n_steps > 1 && n_steps == n_held_steps() + 1 && n_same >= n_settled();
  n_cached = std::min(n_cached, n_same);

  for (int index = n_same; index < n_tokens; ++index) {
    const GivenStep& step = steps[index / per_step_];
    if (holds(index, step)) continue;
    const std::span<const float> input = step.inputs[index % per_step_];
    tokens_[index].input.assign(input.begin(), input.end());
    unseen.push_back(index);
  }
  n_tokens_ = n_tokens;
  std::ranges::transform(steps, timesteps_.begin(), &GivenStep::timestep);
  end_at(n_steps, steps.back().timestep);
  counts_up_ = newest_ != last_newest_;  // some codebases stop at their table's last row
  last_newest_ = newest_;
}

void Window::anticipate() {
  if (!continued_) return;
  n_tokens_ = n_settled();
  n_cached = std::min(n_cached, n_tokens_);
  if (n_steps_ == full_length_ || n_steps_ == std::ssize(timesteps_)) {
    drop(std::min(leaving_step_, n_steps_ - 2));
  }
  end_at(n_held_steps() + 1, newest_ + counts_up_);
}

}  // namespace fastdt
