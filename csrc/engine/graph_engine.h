// The host's side of a step on a GPU: it replays captured CUDA graphs between pinned buffers.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "engine/engine.h"

namespace fastdt {

using CudaHandle = std::uintptr_t;

// Functions of the CUDA driver. They are handed in, so that the build needs no CUDA.
struct CudaDriver {
  int (*stream_get_context)(CudaHandle stream, CudaHandle* context);
  int (*push_context)(CudaHandle context);
  int (*pop_context)(CudaHandle* context);
  int (*launch_graph)(CudaHandle graph, CudaHandle stream);
  int (*query_stream)(CudaHandle stream);
  int (*synchronize_stream)(CudaHandle stream);
};

// The driver's errors throw std::runtime_error. The calling thread keeps its current device.
class GraphStream {
 public:
  GraphStream(const CudaDriver& driver, CudaHandle stream);

  // Returns when all have finished.
  void run(std::span<const CudaHandle> graphs) const;
  // Returns once `graph` has written every result, and leaves `afterwards`, if not 0, running.
  // Watching that memory saves the time that the driver takes to learn that a graph has ended.
  void run_until_written(CudaHandle graph, std::span<float> results, CudaHandle afterwards) const;

 private:
  class InContext;

  CudaDriver driver_;
  CudaHandle stream_, context_;
};

struct StepGraphs {
  int n_rows;
  CudaHandle step;
  CudaHandle rebuild_next;   // for the rows of the last step; 0 without background work
  CudaHandle rebuild_given;  // for the rows in the pinned buffer; 0 if nothing is ever rebuilt
};

// A row for each environment.
struct PinnedBuffers {
  int num_envs, n_inputs, n_outputs;
  std::int64_t* env_ids;  // -1 for a spare row
  std::int64_t* timesteps;
  float* inputs;
  float* outputs;
};

class GraphEngine final : public Engine {
 public:
  // `graphs` ascend in size, up to every environment. The first `filling_steps` of an episode leave
  // the caches just as the next step needs them. If `padded`, even step 0 needs a rebuild.
  GraphEngine(GraphStream stream, PinnedBuffers pinned, std::vector<StepGraphs> graphs,
              int filling_steps, bool padded);

  bool step(const StepBatch& steps) override;
  void prepare() override;
  // Says that something else is about to use the caches.
  void forget();

  const PinnedBuffers& pinned() const { return pinned_; }

 private:
  bool rebuilds() const { return graphs_.back().rebuild_given != 0; }
  // Returns whether there was anything to rebuild.
  bool rebuild_stale(int n_rows, const std::int64_t* env_ids, const std::int64_t* timesteps);
  const StepGraphs& smallest_for(int n_rows);

  GraphStream stream_;
  PinnedBuffers pinned_;
  std::vector<StepGraphs> graphs_;
  int filling_steps_;
  bool padded_;
  std::vector<std::int64_t> every_env_;
  std::vector<std::int64_t> prepared_for_;  // the timestep whose prefix is in the caches, or -1
  std::vector<std::int64_t> awaited_;       // the next timestep
};

}  // namespace fastdt
