// Steps environments through a program, and rebuilds their next windows between calls.
#pragma once

#include <memory>
#include <vector>

#include "engine/engine.h"
#include "engine/matrices.h"
#include "threads/prefill_scheduler.h"

namespace fastdt {

class CpuEngine final : public Engine {
 public:
  // `n_threads` work on a step, the caller included. In the `background`, a worker prepares.
  CpuEngine(std::unique_ptr<Program> program, int num_envs, int n_threads, Background background);

  bool step(const StepBatch& steps) override;
  void remember(const StepBatch& steps) override;
  void prepare() override;
  void retire() override { scheduler_.stop_busy_waiting(); }
  std::span<float> recurrent_state(std::int64_t env, std::int64_t timestep) override {
    return {kv_cache_.state(env, timestep), kv_cache_.state_size()};
  }

  const Program& program() const { return *program_; }
  // Cancels the prefill and discards its results, so that the weights can be overwritten before the
  // next step.
  Program& idle_program();
  int num_envs() const { return progress_.size(); }

 private:
  struct Progress {
    std::int64_t next_timestep = 0;
    // Whether the KV cache holds the window of next_timestep, except for that step's new tokens.
    bool prepared = true;
  };

  // The memory in which one thread works on a group of environments.
  struct Workspace : Matrices {
    Workspace(const Program& program, int group_size, int pass_rows);

    // These list each environment's newest token, the tokens that the KV cache still lacks, and the
    // tokens in the matrix of the current pass.
    std::vector<Segment> newest, wanted, pass;
  };

  template <typename Work>
  void for_each_group(int n_envs, int n_rebuilds, int owner, const Work& work);
  void step_group(const StepBatch& steps, int first, int end, const Runner& runner);
  void embed_new_tokens(const StepBatch& steps, int first, int end, const Runner& runner);
  void extend_windows(const Runner& runner, bool carry_newest);
  void prefill(int thread);
  bool is_prepared(std::int64_t env, std::int64_t timestep) const;
  bool stays_prepared(std::int64_t timestep) const;

  const std::unique_ptr<Program> program_;
  const KvCache kv_cache_;
  const int group_size_, pass_rows_;
  const bool positions_follow_window_;
  std::vector<Progress> progress_;
  std::vector<std::int64_t> unprepared_;
  std::vector<std::unique_ptr<Workspace>> workspaces_;
  std::vector<std::unique_ptr<OpScratch>> scratch_;
  PrefillScheduler scheduler_;  // declared last, so that its workers stop first
};

}  // namespace fastdt
