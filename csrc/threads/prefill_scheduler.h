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
#include <stdexcept>

#include "threads/cache_warmer.h"
#include "threads/thread_pool.h"

namespace fastdt {

// One core reads this many bytes of weights before another could wake up and help. A larger model
// is worth several threads even for a single token.
inline constexpr std::size_t kLargeModelBytes = 4 << 20;

// What an engine's threads do between calls.
enum class Background {
  kNone,
  kSleep,    // They prefill and warm the caches, and otherwise sleep.
  kBusyWait  // The same, but the workers never sleep.
};

inline Background background_of(bool background, bool busy_wait) {
  if (busy_wait && !background) {
    throw std::invalid_argument("busy_wait keeps the background worker awake, and there is none");
  }
  return busy_wait ? Background::kBusyWait : background ? Background::kSleep : Background::kNone;
}

class PrefillScheduler {
 public:
  // `n_threads` work on a call, the caller included. `prefill` is empty if there is never
  // anything to prefill. `blocks` are what a call reads, in order, and must outlive the scheduler.
  PrefillScheduler(int n_threads, Background background, std::span<const Block> blocks,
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

  // Any thread may call it.
  void stop_busy_waiting();

  ThreadPool& pool() const { return *pool_; }
  // The number of thread indices. It exceeds `n_threads` if the only worker is there to prefill.
  int pool_size() const { return n_workers_ + 1; }

  const int n_threads;

 private:
  bool busy_waits() const { return background_ == Background::kBusyWait; }
  void start_pool();
  void abandon_pool();

  const CachedBlocks blocks_;
  const Background background_;
  const int n_workers_;
  const bool wake_before_call_;
  const Clock::duration min_useful_pause_;
  const std::function<void(int)> prefill_;
  Clock::time_point last_call_end_{};
  std::array<Clock::duration, 3> pauses_{};  // the most recent ones, oldest first
  int n_short_pauses_ = 0;                   // how many in a row were under min_useful_pause_
  Clock::time_point earliest_next_call_{};
  Clock::duration prefill_time_per_token_{1};
  int fork_count_at_start_ = 0;
  std::unique_ptr<ThreadPool> pool_;
  std::unique_ptr<CacheWarmer> warmer_;
};

}  // namespace fastdt
