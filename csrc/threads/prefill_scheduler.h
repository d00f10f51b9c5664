// Decides whether a worker prefills between an engine's calls, and how much.
//
// Most of the next window is known before the next observation arrives. To prefill is to compute
// the KV cache for that part, as an engine's prepare() does. The scheduler measures the pauses
// between calls, and submits the prefill as its ThreadPool's job if they are long enough. Whatever
// is not prefilled in time is computed by the next call, with the same result.
#pragma once

#include <array>
#include <cstdint>
#include <memory>

#include "threads/thread_pool.h"

namespace fastdt {

// One core reads this many bytes of weights before another could wake up and help. A larger model
// is worth several threads even for a single token.
inline constexpr std::size_t kLargeModelBytes = 4 << 20;

class PrefillScheduler {
 public:
  // `n_threads` work on a call, the caller included. With `background`, a worker runs `prefill`
  // between calls. `weights` are what a call reads, in order, and must outlive the scheduler.
  PrefillScheduler(int n_threads, bool background, std::span<const WeightBlock> weights,
                   std::size_t weight_bytes, std::function<void(int thread)> prefill);
  ~PrefillScheduler();

  // Stops the prefill, after which the caller owns the engine. In the child of a fork, it also
  // starts new workers. Returns whether it had to wait for the prefill.
  bool cancel_prefill();
  // These two enclose each call from the user's loop. begin_call() includes cancel_prefill().
  bool begin_call();
  void end_call(bool needs_prefill);

  // The prefill may call this to split its `n_tokens`: each prefill_next(n) must compute the next
  // n of them. Tokens that do not fit into a brief pause are left to the call, where they share one
  // pass over the weights with the new tokens.
  void prefill_within_pause(std::int64_t n_tokens,
                            const std::function<void(std::int64_t n)>& prefill_next);

  ThreadPool& pool() const { return *pool_; }
  // The number of thread indices. It exceeds `n_threads` if the only worker is there to prefill.
  int pool_size() const { return n_workers_ + 1; }

  const int n_threads;

 private:
  void start_pool();
  void abandon_pool();

  const std::span<const WeightBlock> weights_;
  const int n_workers_;
  const bool background_, wake_before_call_;
  const Clock::duration min_useful_pause_;
  const std::function<void(int)> prefill_;
  Clock::time_point last_call_end_{};
  std::array<Clock::duration, 3> pauses_{};  // the most recent ones, oldest first
  int n_short_pauses_ = 0;                   // how many in a row were under min_useful_pause_
  Clock::time_point earliest_next_call_{};
  Clock::duration prefill_time_per_token_{1};
  int fork_count_at_start_ = 0;
  std::unique_ptr<ThreadPool> pool_;
};

}  // namespace fastdt
