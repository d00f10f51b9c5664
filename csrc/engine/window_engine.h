// Runs a program on whole windows, for callers that keep their own history.
//
// The outputs are a function of the call alone, bit for bit. Whatever a window shares with the one
// before is found by comparing their contents, and is not computed again.
#pragma once

#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "engine/matrices.h"
#include "engine/window.h"
#include "threads/prefill_scheduler.h"

namespace fastdt {

// Which tokens' outputs a call returns.
struct OutputSelection {
  bool returns, actions;  // whether these are returned as well as the states
  bool newest_only;       // whether only the newest step's tokens are returned

  int per_step() const { return returns + 1 + actions; }
  bool operator==(const OutputSelection&) const = default;
};

// The arrays are [n_rows][n_steps], and then the size of an item.
struct WindowBatch {
  int n_rows, n_steps;
  const float *returns, *states, *actions;
  const std::int64_t* timesteps;  // null if the model has no table for them
  const float* mask;              // 1 where a step is real, and 0 on padding; null: all are real
  OutputSelection selection;
  float* outputs;  // [n_rows][n_steps, or 1][reading.per_step()][n_outputs], zero on padding
};

class WindowEngine {
 public:
  // The program's token stage must not touch the caches, since tokens move within them.
  WindowEngine(std::unique_ptr<const Program> program, int n_actions, int n_threads);

  // Returns false, with no outputs, for a row that is empty or longer than the context, a timestep
  // outside the table, a mask of other values, and numbers that are not finite or overflow.
  bool run(const WindowBatch& call);
  // Does now, on this thread, what the worker would do between calls.
  void prepare();

  const Program& program() const { return *program_; }
  int n_actions() const { return inputs_[per_step_ - 1].width; }
  int state_size() const { return inputs_[per_step_ - 2].width; }
  // The number of tokens that calls have computed. Prefilled tokens do not count.
  std::int64_t n_computed() const { return n_computed_; }
  // The last call read no row of the timestep table outside [first, second).
  std::pair<std::int64_t, std::int64_t> timesteps_read() const { return timesteps_read_; }

 private:
  struct TokenIndex {
    int row, token;
  };

  // The tokens that one thread takes through all the layers. A token's position is its index in its
  // window.
  struct Pass : Matrices {
    Pass(const Program& program, int encode_rows);

    std::vector<Segment> segments, read;
  };

  void reallocate(int n_rows);
  void prefill(int thread, std::int64_t n_tokens);
  bool gather(const WindowBatch& call, int row);
  void embed_changed(const Runner& runner);
  void extend(const Runner& runner, std::int64_t n_tokens, bool between_calls);
  void plan(Pass& pass, TokenIndex& next, int n_wanted) const;
  void load_embeddings(const Pass& pass) const;
  void read_outputs(Pass& pass, const Runner& runner) const;
  bool write_outputs(const WindowBatch& call, int row) const;
  template <typename Work>
  void with_runner(int owner, const Work& work);
  std::int64_t n_uncached() const;
  // The index, within a step, of the first token whose output is returned.
  int first_read() const { return per_step_ - 2 - selection_.returns; }
  float* output(int row, int token) const;

  const std::unique_ptr<const Program> program_;
  const int per_step_, group_size_;
  // The window stage, split after each Append. All threads finish one phase before any starts the
  // next, because the next attends to the keys that the others appended.
  std::vector<Stage> phases_;
  // The columns of the encode stage that hold each kind of token's input and embedding.
  std::vector<Columns> inputs_, embeddings_;
  PositionDependence positions_;
  std::int64_t n_timesteps_ = 0;

  std::optional<KvCache> kv_cache_;
  std::vector<CachedWindow> windows_;
  std::vector<std::int64_t> timesteps_;
  std::unique_ptr<float[]> outputs_;
  std::vector<std::unique_ptr<OpScratch>> scratch_;
  bool last_call_finished_ = false;  // if not, nothing that is cached can be trusted
  int n_rows_ = 0;
  OutputSelection selection_{};
  std::int64_t n_computed_ = 0;
  std::pair<std::int64_t, std::int64_t> timesteps_read_;

  // These are temporaries of the call in progress.
  std::vector<GivenStep> steps_;
  std::vector<int> changed_in_row_;
  std::array<std::vector<TokenIndex>, 3> changed_;  // one list for each kind of token
  std::vector<std::unique_ptr<Pass>> passes_;       // one for each thread

  PrefillScheduler scheduler_;  // declared last, so that its workers stop first
};

}  // namespace fastdt
