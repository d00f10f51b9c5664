// What a WindowEngine remembers of one row of its last call, and how much of that still holds.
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
struct Positions {
  bool own_timestep = false, newest_timestep = false, window_length = false;
};

class Window {
 public:
  struct Token {
    std::vector<float> input;
    int slot;  // where its embedding is kept: that stays put when the window slides
  };

  // `timesteps` is this row's part of what the Runner reads, one for each step of the context.
  Window(int per_step, Positions positions, std::span<std::int64_t> timesteps);

  // Becomes the first `n_tokens` of `steps`, and lists the tokens that must be embedded anew.
  void become(std::span<const GivenStep> steps, int n_tokens, std::vector<int>& unseen);
  // Becomes what the next window will probably begin with. A wrong guess only costs time.
  void anticipate();

  const Token& token(int index) const { return tokens_[index]; }
  int n_tokens() const { return n_tokens_; }
  // The window's length, which after anticipate() counts the step to come.
  int n_steps() const { return n_steps_; }

  int n_cached = 0;  // the caches and outputs of this many leading tokens are up to date

 private:
  bool holds(int index, const GivenStep& step) const;
  int n_matching(std::span<const GivenStep> steps, int from, int end, int shift) const;
  int n_held_steps() const { return (n_tokens_ + per_step_ - 1) / per_step_; }
  // The last action is a placeholder, until the next window says what was done.
  int n_settled() const { return n_held_steps() * per_step_ - 1; }
  void drop(int step);
  void end_at(int n_steps, std::int64_t newest);

  int per_step_;
  Positions positions_;
  std::span<std::int64_t> timesteps_;
  std::vector<Token> tokens_;
  int n_tokens_ = 0, n_steps_ = 0;
  std::int64_t newest_ = 0;

  // How the caller's windows have moved.
  bool continued_ = false;  // the window is the last and one more step, less at most one that left
  int full_length_ = 0;     // at which they slide
  int leaving_step_ = 0;    // not the first, where constant padding comes before it
  std::int64_t last_newest_ = 0;
  bool counts_up_ = true;
};

}  // namespace fastdt
