// One row of a WindowEngine's last call, and how much of what was computed for it is still valid.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace fastdt {

// One step of a window as the caller holds it: the inputs of its tokens, in their order.
struct GivenStep {
  std::array<std::span<const float>, 3> inputs;
  std::int64_t timestep;
};

// What a model's embeddings depend on, besides a token's own input.
struct PositionDependence {
  bool own_timestep = false, newest_timestep = false, window_length = false;
};

class CachedWindow {
 public:
  struct Token {
    std::vector<float> input;
    int slot;  // where its embedding is stored, which does not change when the window slides
  };

  // `timesteps` is this row's part of what the Runner reads, one for each step of the context.
  CachedWindow(int per_step, PositionDependence positions, std::span<std::int64_t> timesteps);

  // Replaces the contents by the first `n_tokens` of `steps`. Adds to `changed` the indices of the
  // tokens that must be embedded again.
  void update(std::span<const GivenStep> steps, int n_tokens, std::vector<int>& changed);
  // Replaces the contents by what the next window will probably begin with, so that it can be
  // prefilled. A wrong guess only costs time.
  void predict_next();

  const Token& token(int index) const { return tokens_[index]; }
  int n_tokens() const { return n_tokens_; }
  // The window's length. After predict_next(), it includes the step to come.
  int n_steps() const { return n_steps_; }

  int n_cached = 0;  // the caches and outputs of this many leading tokens are up to date

 private:
  bool holds(int index, const GivenStep& step) const;
  int n_matching(std::span<const GivenStep> steps, int from, int end, int shift) const;
  int n_held_steps() const { return (n_tokens_ + per_step_ - 1) / per_step_; }
  // Counts all tokens but the last action, which is a placeholder until the next window gives it.
  int n_confirmed() const { return n_held_steps() * per_step_ - 1; }
  void drop(int step);
  void end_at(int n_steps, std::int64_t newest);

  int per_step_;
  PositionDependence positions_;
  std::span<std::int64_t> timesteps_;
  std::vector<Token> tokens_;
  int n_tokens_ = 0, n_steps_ = 0;
  std::int64_t newest_ = 0;

  // The rest records how the caller's windows change from call to call, for predict_next().
  bool continued_ = false;  // the last update() added one step, and dropped at most one
  int full_length_ = 0;     // the length at which the windows start to slide
  int dropped_step_ = 0;    // the step that a slide drops: not 0 if constant padding comes first
  std::int64_t last_newest_ = 0;
  bool counts_up_ = true;
};

}  // namespace fastdt
