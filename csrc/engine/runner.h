// Runs a stage's ops over a matrix of tokens, on one thread or sharing each large op with a pool.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "engine/kv_cache.h"
#include "program/program.h"
#include "threads/thread_pool.h"

namespace fastdt {

// A thread that takes rows of its own must read all the weights itself. From this many rows for
// each thread, that is faster than sharing each op between the threads.
inline constexpr int kMinRowsPerThread = 24;

// Consecutive tokens of one environment, in consecutive rows.
struct Segment {
  std::int64_t env;
  std::int64_t timestep;  // the newest step of the window that holds them
  std::int64_t position;  // the position of the first token
  int row, n_rows;
};

// The temporary memory that one thread needs inside an op.
struct OpScratch {
  static constexpr int kPatchRows = 48;

  OpScratch(const Program& program, const KvCache& kv_cache);

  Arena arena;
  float* scores;
  simd::Rows patches;
  std::span<simd::QuantisedBlock> quantised;  // an integer product's source
};

struct Runner {
  const Program& program;
  const KvCache& kv_cache;
  std::span<const std::unique_ptr<OpScratch>> scratch;  // indexed by thread
  ThreadPool* pool;                                     // null if this thread works alone
  // The index of the thread that calls run().
  int thread;
  // The timesteps of each window's steps, as [env][context]. If null, they count up from 0, as in
  // an episode.
  const std::int64_t* timesteps = nullptr;

  void run(const Stage& stage, simd::Rows rows, std::span<const Segment> segments) const;
};

// Returns a row stride, in floats, that is an odd number of cache lines. A column's values then
// spread over all the sets of the processor's cache.
inline std::ptrdiff_t staggered_stride(std::ptrdiff_t width) {
  return ((width + 15) / 16 | 1) * 16;
}

}  // namespace fastdt
