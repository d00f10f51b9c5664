// One row of a WindowEngine's last call, and how much of what was computed for it is still valid.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "program/program.h"

namespace fastdt {

// One token of a window, as the caller holds it.
struct GivenToken {
  int kind;  // which of the program's `tokens` embeds it
  std::span<const float> input;
  std::int64_t timestep;
  bool wanted;  // whether the caller reads its outputs
};

class CachedWindow {
 public:
  struct Token {
    int kind = -1;
    std::vector<float> input;
    std::int64_t timestep;
    int slot;  // where its embedding is stored, which does not change when the window slides
  };
  struct Output {
    bool wanted = false, computed = false;
  };

  // `timesteps` is this row's part of what the Runner reads, one for each step of the context.
  CachedWindow(const Program& program, std::span<std::int64_t> timesteps);

  // Replaces the contents. Adds to `changed` the indices of the tokens that must be embedded again.
  void update(std::span<const GivenToken> given, std::vector<int>& changed);
  // Replaces the contents by what the next window will probably begin with, so that it can be
  // prefilled. A wrong guess only costs time.
  void predict_next();

  const Token& token(int index) const { return tokens_[index]; }
  int n_tokens() const { return n_tokens_; }
  // The window's length. After predict_next(), it includes the step to come.
  int n_steps() const { return n_steps_; }

  int n_cached = 0;             // the caches of this many leading tokens are up to date
  std::vector<Output> outputs;  // by token

 private:
  // How a caller's window moves on by one step. Its last `n_placeholders` tokens are replaced, and
  // once it has `full_length` tokens, `size` of them are dropped from `first_dropped` on. That is
  // not 0 if a prompt or constant padding comes first.
  struct Advance {
    int size = 0, n_placeholders = 0, first_dropped = 0, full_length;
  };

  bool holds(int index, const GivenToken& token) const;
  int n_matching(std::span<const GivenToken> given, int from, int shift) const;
  bool follow_advance(std::span<const GivenToken> given);
  void drop(int first, int count);
  void end_at(int n_tokens, std::int64_t newest);
  void keep_cached(int n_tokens);

  const Program* program_;
  std::span<std::int64_t> timesteps_;
  std::vector<Token> tokens_;
  int n_tokens_ = 0, n_steps_ = 0;
  std::int64_t newest_ = 0;

  // The rest records how the caller's windows change from call to call, for predict_next().
  Advance advance_;
  bool predicted_ = false;  // the contents are a prediction
  // Some loops make several calls in a step, and only the first of them advances.
  int calls_per_step_ = 1, calls_since_advance_ = -1;
  std::int64_t last_newest_ = 0;
  bool counts_up_ = true;
};

}  // namespace fastdt
