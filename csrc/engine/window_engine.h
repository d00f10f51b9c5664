// Runs a program on whole windows, for callers that keep their own history.
//
// The outputs are a function of the call alone, bit for bit. Whatever a window shares with the one
// before is found by comparing their contents, and is not computed again.
#pragma once

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "engine/crew.h"
#include "engine/matrices.h"
#include "engine/window.h"

namespace fastdt {

// Which tokens' outputs a call returns.
struct Reading {
  bool returns, actions;  // besides the states
  bool newest_only;       // of the steps

  int per_step() const { return returns + 1 + actions; }
  bool operator==(const Reading&) const = default;
};

// The arrays are [n_rows][n_steps], and then the size of an item.
struct Windows {
  int n_rows, n_steps;
  const float *returns, *states, *actions;
  const std::int64_t* timesteps;  // null if the model has no table for them
  const float* mask;              // 1 where a step is real, and 0 on padding; null: all are real
  Reading reading;
  float* outputs;  // [n_rows][n_steps, or 1][reading.per_step()][n_outputs], zero on padding
};

class WindowEngine {
 public:
  // The program's token stage must not touch the caches, since tokens move within them.
  WindowEngine(std::unique_ptr<const Program> program, int n_actions, int n_threads);

  // Returns false, with no outputs, for a row that is empty or longer than the context, a timestep
  // outside the table, a mask of other values, and numbers that are not finite or overflow.
  bool run(const Windows& call);
  // Does now, on this thread, what the worker would do between calls.
  void prepare();

  const Program& program() const { return *program_; }
  int n_actions() const { return inputs_[per_step_ - 1].width; }
  int state_size() const { return inputs_[per_step_ - 2].width; }
  std::int64_t n_computed() const { return n_computed_; }  // tokens, by calls and not between them
  // The last call read no row of the timestep table outside [first, second).
  std::pair<std::int64_t, std::int64_t> timesteps_read() const { return timesteps_read_; }

 private:
  struct Place {
    int row, token;
  };

  // Tokens that one thread takes through all the layers. Their indices are their positions.
  struct Pass : Matrices {
    Pass(const Program& program, int encode_rows);

    std::vector<Segment> segments, read;
  };

  void start_over(int n_rows);
  void prepare_as(int member, std::int64_t n_tokens);
  bool gather(const Windows& call, int row);
  void embed_unseen(const Runner& runner);
  void extend(const Runner& runner, std::int64_t n_tokens, bool between_calls);
  void plan(Pass& pass, Place& next, int n_wanted) const;
  void load_embeddings(const Pass& pass) const;
  void read_outputs(Pass& pass, const Runner& runner) const;
  bool write_outputs(const Windows& call, int row) const;
  template <typename Work>
  void with_runner(int leader, const Work& work);
  std::int64_t n_uncached() const;
  int first_read() const { return per_step_ - 2 - reading_.returns; }  // of a step's tokens
  float* output(int row, int token) const;

  const std::unique_ptr<const Program> program_;
  const int per_step_, group_size_;
  std::vector<Stage> phases_;  // the window stage, cut wherever it has filled a cache
  std::vector<Columns> inputs_, embeddings_;  // in the encode stage, for each token of a step
  Positions positions_;
  std::int64_t n_timesteps_ = 0;

  std::optional<Memory> memory_;
  std::vector<Window> windows_;
  std::vector<std::int64_t> timesteps_;
  std::unique_ptr<float[]> outputs_;
  std::vector<std::unique_ptr<OpScratch>> scratch_;
  bool intact_ = false;  // the last call ran to its end
  int n_rows_ = 0;
  Reading reading_{};
  std::int64_t n_computed_ = 0;
  std::pair<std::int64_t, std::int64_t> timesteps_read_;

  // Of the work in progress.
  std::vector<GivenStep> steps_;
  std::vector<int> unseen_in_row_;
  std::array<std::vector<Place>, 3> unseen_;   // for each token of a step
  std::vector<std::unique_ptr<Pass>> passes_;  // one for each thread

  Crew crew_;  // last, so that its workers stop first
};

}  // namespace fastdt
