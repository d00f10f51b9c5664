// A thread that warms the caller's own core just before its next call. It needs Linux.
//
// While the caller sleeps, its core powers down and other programs evict the weights. A worker on
// another core cannot undo that: cores have their own first two cache levels, and often their own
// third. So this thread follows the caller to its core, where it runs at idle priority: it never
// takes the core from a thread that has just woken, and gives way as soon as the caller does wake.
//
// It shares no lock with the caller, who could otherwise wait for a thread that gets no CPU time.
#pragma once

#include <semaphore.h>

#include <atomic>
#include <ctime>
#include <thread>

#include "threads/cached_blocks.h"

namespace fastdt {

class CacheWarmer {
 public:
  // `blocks` must outlive it. With `busy_wait`, it reads them for the whole of each pause, so that
  // a call may come at any time.
  CacheWarmer(const CachedBlocks& blocks, bool busy_wait);
  ~CacheWarmer();

  // For the caller. In a steady loop, neither makes a system call.
  void begin_call() { next_call_.store(kNoCall, std::memory_order_relaxed); }
  void expect_call(Clock::time_point now, Clock::duration pause);

  // For any thread.
  void stop_busy_waiting() { busy_wait_ = false; }

 private:
  static constexpr Clock::time_point kNoCall{};

  void run();
  void serve(Clock::time_point call);
  bool caller_is_busy();
  void sleep_until(Clock::time_point time);

  const CachedBlocks& blocks_;
  std::atomic<bool> busy_wait_;
  std::atomic<Clock::time_point> next_call_ = kNoCall;
  std::atomic<Clock::duration> pause_{};
  std::atomic<int> callers_core_ = -1;
  std::atomic<clockid_t> callers_clock_{};
  std::atomic<bool> parked_ = false, stopping_ = false;

  // Only the thread touches these.
  Clock::time_point last_check_{};
  Clock::duration callers_cpu_time_{};

  sem_t wake_up_;
  std::thread thread_;
};

}  // namespace fastdt
