#include "engine/graph_engine.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <chrono>
#include <numeric>
#include <stdexcept>
#include <string>
#include <utility>

namespace fastdt {
namespace {

using namespace std::chrono_literals;

constexpr int kNotReady = 600;  // CUDA_ERROR_NOT_READY
// A NaN that no arithmetic gives: a GPU's own are 0x7fffffff.
constexpr std::uint32_t kUnwritten = 0xffc0fa57;
constexpr auto kQueryPeriod = 200us;  // a graph that has failed will never write

void check(int status) {
  if (status != 0) throw std::runtime_error("CUDA driver error " + std::to_string(status));
}

bool is_written(float& result) {
  const float value = std::atomic_ref(result).load(std::memory_order_acquire);
  return std::bit_cast<std::uint32_t>(value) != kUnwritten;
}

}  // namespace

class GraphStream::InContext {
 public:
  explicit InContext(const GraphStream& stream) : driver_(stream.driver_) {
    check(driver_.push_context(stream.context_));
  }
  ~InContext() {
    CudaHandle popped;
    driver_.pop_context(&popped);
  }

 private:
  const CudaDriver& driver_;
};

GraphStream::GraphStream(const CudaDriver& driver, CudaHandle stream)
    : driver_(driver), stream_(stream) {
  check(driver_.stream_get_context(stream_, &context_));
}

void GraphStream::run(std::span<const CudaHandle> graphs) const {
  const InContext entered(*this);
  for (const CudaHandle graph : graphs) check(driver_.launch_graph(graph, stream_));
  check(driver_.synchronize_stream(stream_));
}

void GraphStream::run_until_written(CudaHandle graph, std::span<float> results,
                                    CudaHandle afterwards) const {
  std::ranges::fill(results, std::bit_cast<float>(kUnwritten));
  const InContext entered(*this);
  check(driver_.launch_graph(graph, stream_));
  if (afterwards) check(driver_.launch_graph(afterwards, stream_));

  const auto now = std::chrono::steady_clock::now;
  auto next_query = now() + kQueryPeriod;
  for (float& result : results) {
    while (!is_written(result)) {
      if (now() < next_query) continue;
      const int status = driver_.query_stream(stream_);
      if (status != kNotReady) return check(status);
      next_query = now() + kQueryPeriod;
    }
  }
}

GraphEngine::GraphEngine(GraphStream stream, PinnedBuffers pinned, std::vector<StepGraphs> graphs,
                         int filling_steps, bool padded)
    : stream_(stream),
      pinned_(pinned),
      graphs_(std::move(graphs)),
      filling_steps_(filling_steps),
      padded_(padded),
      every_env_(pinned.num_envs) {
  if (graphs_.empty() || graphs_.back().n_rows != pinned_.num_envs ||
      !std::ranges::is_sorted(graphs_, {}, &StepGraphs::n_rows)) {
    throw std::invalid_argument("the graphs do not fit the buffers");
  }
  std::iota(every_env_.begin(), every_env_.end(), 0);
  forget();
}

bool GraphEngine::step(const StepBatch& steps) {
  const std::size_t n = steps.n_rows;
  if (n == 0) return true;
  const bool was_stale = rebuild_stale(n, steps.env_ids, steps.timesteps);
  std::copy_n(steps.env_ids, n, pinned_.env_ids);
  std::copy_n(steps.timesteps, n, pinned_.timesteps);
  std::copy_n(steps.inputs, n * pinned_.n_inputs, pinned_.inputs);
  const StepGraphs& graphs = smallest_for(n);
  const bool filling = *std::max_element(steps.timesteps, steps.timesteps + n) < filling_steps_;
  // Spare rows are awaited too, or a late write to one could pass for the next call's result.
  const std::span results(pinned_.outputs, std::size_t(graphs.n_rows) * pinned_.n_outputs);
  stream_.run_until_written(graphs.step, results, filling ? 0 : graphs.rebuild_next);
  std::copy_n(pinned_.outputs, n * pinned_.n_outputs, steps.outputs);

  for (std::size_t row = 0; row < n; ++row) {
    const std::int64_t env = steps.env_ids[row], next = steps.timesteps[row] + 1;
    prepared_for_[env] = filling || graphs.rebuild_next ? next : -1;
    awaited_[env] = next;
  }
  return !was_stale;
}

void GraphEngine::prepare() { rebuild_stale(pinned_.num_envs, every_env_.data(), awaited_.data()); }

void GraphEngine::forget() {
  prepared_for_.assign(pinned_.num_envs, -1);
  awaited_.assign(pinned_.num_envs, 0);
}

bool GraphEngine::rebuild_stale(int n_rows, const std::int64_t* env_ids,
                                const std::int64_t* timesteps) {
  if (!rebuilds()) return false;
  int n_stale = 0;
  for (int row = 0; row < n_rows; ++row) {
    const std::int64_t env = env_ids[row], timestep = timesteps[row];
    if (prepared_for_[env] == timestep || (timestep == 0 && !padded_)) continue;
    pinned_.env_ids[n_stale] = env;
    pinned_.timesteps[n_stale++] = timestep - 1;
    prepared_for_[env] = timestep;
  }
  if (n_stale > 0) stream_.run({&smallest_for(n_stale).rebuild_given, 1});
  return n_stale > 0;
}

// Also marks the rows that those graphs have to spare.
const StepGraphs& GraphEngine::smallest_for(int n_rows) {
  const StepGraphs& graphs = *std::ranges::lower_bound(graphs_, n_rows, {}, &StepGraphs::n_rows);
  std::fill(pinned_.env_ids + n_rows, pinned_.env_ids + graphs.n_rows, -1);
  return graphs;
}

}  // namespace fastdt
