// Computes a Trajectory Transformer's logits for many beams. The Python class that wraps it
// documents the calls.
//
// Every token's keys and values are stored once, as a node. A beam's path is the list of the nodes
// that it attends to. Beams therefore share their prefix and their ancestors, and reordering them
// moves no node.
#pragma once

#include <memory>
#include <span>
#include <variant>
#include <vector>

#include "engine/runner.h"
#include "program/reader.h"
#include "threads/prefill_scheduler.h"

namespace fastdt {

struct BeamLimits {
  int num_envs, group_size;
  int n_beams, beam_tokens, prefix_tokens;  // the limits for one environment
};

struct Prefix {
  std::int64_t env, n_kept;
  std::vector<int> tokens;
};

// A call that does not fit the limits throws std::invalid_argument.
class BeamEngine {
 public:
  BeamEngine(TokenProgram program, BeamLimits limits, int n_threads);

  // Both methods write `logits` [rows][n_bins].
  void extend_prefixes(std::span<const Prefix> prefixes, float* logits);
  // After the given tokens, appends the likeliest token `n_greedy` times, and writes those to
  // `chosen` [n_greedy][rows].
  void extend_beams(std::span<const int> parents, std::span<const int> tokens, int n_greedy,
                    std::int64_t* chosen, float* logits);

  int n_bins() const { return program_.heads[0].outputs; }

 private:
  // A stage in parts. The Runner runs each Stage, and this engine runs the ops between them, which
  // touch the nodes.
  using SplitStage = std::vector<std::variant<Stage, Append, Attend>>;

  struct Beams {
    std::vector<int> nodes;  // [beam][max_path_]
    std::vector<int> lengths;
    std::vector<std::int64_t> positions;  // the position of each beam's next token
    int count = 0;
  };

  // The memory in which one thread works.
  struct Workspace {
    simd::Rows matrix;
    float* scores;
    // There is one path for each row. It ends with the row's own token, unless that is a value
    // token.
    std::vector<simd::Path> paths;
    std::vector<int> prefix_nodes;
  };

  SplitStage split_at_cache_ops(const Stage& stage) const;
  void check(std::span<const Prefix> prefixes) const;
  void check(std::span<const int> parents, std::span<const int> tokens, int n_greedy) const;
  void check_token(int token) const;
  template <typename Work>
  void run_tasks(int n_tasks, const Work& work);
  void extend_prefix(const Prefix& prefix, int beam, float* logits, const Runner& runner);
  void grow(int beam, Beams& parents, int parent, int node);
  void embed(float* row, int token, std::int64_t position) const;
  void run(const SplitStage& parts, int first_row, int n_rows, bool stored,
           const Runner& runner) const;
  void predict(int first_row, int n_rows, std::int64_t position, float* logits,
               const Runner& runner) const;

  // Value tokens are never attended to, so they have no node and no slot.
  bool is_value(std::int64_t position) const { return position % per_step_ == per_step_ - 1; }
  std::int64_t slot(std::int64_t position) const { return position - position / per_step_; }
  std::int64_t first_slot_seen(std::int64_t position) const;
  int* path(Beams& beams, int beam) const { return &beams.nodes[std::size_t(beam) * max_path_]; }
  simd::Rows cache(int index, bool values) const;

  const TokenProgram program_;
  const BeamLimits limits_;
  const int width_, per_step_, context_;
  const int max_path_;   // the length of the longest path
  const int ring_size_;  // the number of prefix nodes for each environment
  const std::ptrdiff_t stride_;
  const int n_nodes_;  // the prefixes' nodes come first, and then the beams'
  const SplitStage token_stage_, final_stage_;
  const KvCache unused_kv_cache_;  // a Runner needs one, but the nodes take its place
  Arena arena_;
  float* const nodes_;  // [cache][keys or values][node][stride]
  std::vector<std::int64_t> prefix_lengths_;
  Beams beams_, next_;
  int n_nodes_used_ = 0;
  std::vector<Workspace> workspaces_;
  std::vector<std::unique_ptr<OpScratch>> scratch_;
  PrefillScheduler scheduler_;  // declared last, so that its workers stop first
};

}  // namespace fastdt
