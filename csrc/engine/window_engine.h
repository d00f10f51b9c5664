// Runs a program on whole windows, for callers that keep their own history.
//
// The outputs are a function of the call alone, bit for bit. Whatever a window shares with the one
// before is found by comparing their contents, and is not computed again.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "engine/matrices.h"
#include "engine/window.h"
#include "threads/prefill_scheduler.h"

namespace fastdt {

class WindowEngine {
 public:
  using Windows = std::span<const std::vector<GivenToken>>;

  // A window is any sequence of the program's `tokens`. `inputs` has the columns that each of them
  // is computed from, and no other token reads those. The token stage must not touch the caches,
  // since tokens move within them.
  WindowEngine(std::unique_ptr<const Program> program, std::vector<Columns> inputs, int n_threads);

  // Calls read(row) for each row, which may then use output(). Returns false, with no such call,
  // for a row that is empty or too long, and for numbers that are not finite or overflow.
  bool run(Windows windows, const std::function<void(int)>& read);
  // The outputs of a wanted token. Those of the row's later tokens follow.
  float* output(int row, int token) const;
  // Does now, on this thread, what the worker would do between calls.
  void prepare();

  const Program& program() const { return *program_; }
  const std::vector<Columns>& inputs() const { return inputs_; }
  // The number of tokens that calls have computed. Prefilled tokens do not count.
  std::int64_t n_computed() const { return n_computed_; }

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
  void embed_changed(const Runner& runner);
  void extend(const Runner& runner, std::int64_t n_tokens);
  int plan(Pass& pass, TokenIndex& next, int n_wanted) const;
  void load_embeddings(const Pass& pass) const;
  void read_outputs(Pass& pass, const Runner& runner);
  bool outputs_are_usable(Windows windows) const;
  template <typename Work>
  void with_runner(int owner, const Work& work);
  std::int64_t n_uncached() const;

  const std::unique_ptr<const Program> program_;
  const int per_step_, group_size_;
  // The window stage, split after each Append. All threads finish one phase before any starts the
  // next, because the next attends to the keys that the others appended.
  std::vector<Stage> phases_;
  const std::vector<Columns> inputs_;

  std::optional<KvCache> kv_cache_;
  std::vector<CachedWindow> windows_;
  std::vector<std::int64_t> timesteps_;
  std::unique_ptr<float[]> outputs_;
  std::vector<std::unique_ptr<OpScratch>> scratch_;
  bool last_call_finished_ = false;  // if not, nothing that is cached can be trusted
  int n_rows_ = 0;
  std::int64_t n_computed_ = 0;

  // These are temporaries of the call in progress.
  std::vector<int> changed_in_row_;
  std::vector<std::vector<TokenIndex>> changed_;  // one list for each kind of token
  std::vector<std::unique_ptr<Pass>> passes_;     // one for each thread

  PrefillScheduler scheduler_;  // declared last, so that its workers stop first
};

}  // namespace fastdt
