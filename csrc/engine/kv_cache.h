// The keys and values of each environment's recent tokens, for the CPU engines.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "engine/timeline.h"
#include "program/arena.h"
#include "program/program.h"

namespace fastdt {

// Each environment has ring buffers that are indexed by position. One holds the columns that the
// token stage keeps of each token, and the others hold each head's keys and values.
class KvCache {
 public:
  KvCache(const Program& program, int num_envs, int reserved_steps)
      : timeline{program.tokens_per_step(),
                 program.context,
                 program.window_steps,
                 reserved_steps,
                 program.n_action_tokens,
                 !program.padding.empty(),
                 program.prefix},
        capacity(ring_size(program.window_steps * program.tokens_per_step())),
        n_kept_(program.n_kept),
        kept_stride_(std::size_t(simd::padded(n_kept_)) + simd::padded(program.n_history())),
        arena_(lay_out(program, num_envs) * sizeof(float)),
        data_(arena_.take(env_size_ * num_envs)) {}

  float* kept(std::int64_t env, std::int64_t position) const {
    return data_ + env * env_size_ + position % capacity * kept_stride_;
  }

  // What the Delay and Scan ops keep of a token.
  float* history(std::int64_t env, std::int64_t position) const {
    return kept(env, position) + simd::padded(n_kept_);
  }

  simd::HeadCache head(std::int64_t env, int cache, int head) const {
    const auto [offset, n_slots, size] = rings_[cache][head];
    float* keys = data_ + env * env_size_ + offset;
    return {keys, keys + static_cast<std::size_t>(n_slots) * size, n_slots, size};
  }

  // The recurrent state that a Carry op stores. Even and odd steps use different slots, so that a
  // refused step can be repeated from the state before it.
  float* state(std::int64_t env, std::int64_t timestep) const {
    return data_ + (env + 1) * env_size_ - (1 + timestep % 2) * state_stride_;
  }

  std::span<const float> memory() const { return {data_, size_}; }
  std::size_t state_size() const { return state_stride_; }

  const Timeline timeline;
  const int capacity;  // the number of tokens in the largest ring

 private:
  struct Ring {
    std::size_t offset;
    int capacity, size;
  };

  // A ring holds one step more than a head sees, because with sliding attention the previous action
  // still attends to the oldest step.
  int ring_size(int reach) const { return simd::padded(reach + timeline.per_step); }

  std::size_t lay_out(const Program& program, int num_envs) {
    const auto claim = [&](std::size_t n_floats) {
      require_memory((static_cast<double>(env_size_) + n_floats) * num_envs * sizeof(float));
      return std::exchange(env_size_, env_size_ + n_floats);
    };
    claim(capacity * kept_stride_);
    for (int cache = 0; const CacheShape& shape : program.caches) {
      std::vector<Ring>& rings = rings_.emplace_back();
      for (int head = 0; head < shape.n_heads; ++head) {
        const int n_slots = ring_size(program.reach(cache, head));
        rings.push_back(
            {claim(std::size_t{2} * n_slots * shape.head_size), n_slots, shape.head_size});
      }
      // Kernels read past the end of a ring. This gap keeps those reads out of memory that another
      // thread writes.
      claim(simd::kMaxLanes);
      ++cache;
    }
    for (const Op& op : program.final.ops) {
      if (const auto* carry = std::get_if<Carry>(&op)) {
        state_stride_ = std::max<std::size_t>(state_stride_, simd::padded(carry->state.width));
      }
    }
    claim(2 * state_stride_);
    return size_ = env_size_ * num_envs;
  }

  std::vector<std::vector<Ring>> rings_;  // [cache][head]
  int n_kept_;
  std::size_t kept_stride_, state_stride_ = 0, env_size_ = 0, size_ = 0;
  Arena arena_;
  float* data_;
};

}  // namespace fastdt
