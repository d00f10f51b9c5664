#include "engine/window.h"

#include <algorithm>
#include <cstring>

namespace fastdt {

CachedWindow::CachedWindow(int per_step, PositionDependence positions,
                           std::span<std::int64_t> timesteps)
    : per_step_(per_step),
      positions_(positions),
      timesteps_(timesteps),
      tokens_(timesteps.size() * per_step),
      full_length_(timesteps.size()) {
  for (int slot = 0; Token& token : tokens_) token.slot = slot++;
}

bool CachedWindow::holds(int index, const GivenStep& step) const {
  if (index >= n_tokens_) return false;
  if (positions_.own_timestep && timesteps_[index / per_step_] != step.timestep) return false;
  const std::span<const float> input = step.inputs[index % per_step_];
  return std::memcmp(tokens_[index].input.data(), input.data(), input.size_bytes()) == 0;
}

// Returns the index of the first token of `steps` in [from, end) that differs from the stored token
// `shift` places later, or `end` if all match.
int CachedWindow::n_matching(std::span<const GivenStep> steps, int from, int end, int shift) const {
  while (from < end && holds(from + shift, steps[from / per_step_])) ++from;
  return from;
}

void CachedWindow::drop(int step) {
  const auto first = tokens_.begin() + step * per_step_;
  std::rotate(first, first + per_step_, tokens_.begin() + n_held_steps() * per_step_);
  std::shift_left(timesteps_.begin() + step, timesteps_.begin() + n_held_steps(), 1);
  n_tokens_ -= per_step_;
  n_cached = std::min(n_cached, step * per_step_);
}

void CachedWindow::end_at(int n_steps, std::int64_t newest) {
  if ((positions_.window_length && n_steps != n_steps_) ||
      (positions_.newest_timestep && newest != newest_)) {
    n_cached = 0;
  }
  n_steps_ = n_steps;
  timesteps_[n_steps - 1] = newest_ = newest;
}

void CachedWindow::update(std::span<const GivenStep> steps, int n_tokens,
                          std::vector<int>& changed) {
  const int n_steps = steps.size();
  int n_same = n_matching(steps, 0, n_tokens, 0);
  // The window may have slid when predict_next() did not expect it to.
  if (n_steps == n_held_steps() && n_same < n_confirmed()) {
    const int step = n_same / per_step_, end = n_confirmed() - per_step_;
    if (step + 1 < n_steps && n_matching(steps, step * per_step_, end, per_step_) == end) {
      full_length_ = n_steps;
      drop(dropped_step_ = step);
      n_same = end;
    }
  }
  continued_ = n_steps > 1 && n_steps == n_held_steps() + 1 && n_same >= n_confirmed();
  n_cached = std::min(n_cached, n_same);

  for (int index = n_same; index < n_tokens; ++index) {
    const GivenStep& step = steps[index / per_step_];
    if (holds(index, step)) continue;
    const std::span<const float> input = step.inputs[index % per_step_];
    tokens_[index].input.assign(input.begin(), input.end());
    changed.push_back(index);
  }
  n_tokens_ = n_tokens;
  std::ranges::transform(steps, timesteps_.begin(), &GivenStep::timestep);
  end_at(n_steps, steps.back().timestep);
  // Some codebases stop counting timesteps at the last row of their position table.
  counts_up_ = newest_ != last_newest_;
  last_newest_ = newest_;
}

void CachedWindow::predict_next() {
  if (!continued_) return;
  n_tokens_ = n_confirmed();
  n_cached = std::min(n_cached, n_tokens_);
  if (n_steps_ == full_length_ || n_steps_ == std::ssize(timesteps_)) {
    drop(std::min(dropped_step_, n_steps_ - 2));
  }
  end_at(n_held_steps() + 1, newest_ + counts_up_);
}

}  // namespace fastdt
