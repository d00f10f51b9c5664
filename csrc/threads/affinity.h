// Chooses the cores that an engine's threads run on. Outside Linux it does nothing.
#pragma once

#include <sched.h>

#include <atomic>
#include <ctime>
#include <span>
#include <thread>

#include "threads/clock.h"

namespace fastdt {

// Call it first in each new thread. `name` is what tools such as top show.
void set_up_own_thread(const char* name);

// From Linux 6.12 on, lets the calling thread preempt others of its priority when it wakes up.
void ask_for_short_time_slices();

// The CPU time that a thread has used, or 0 if it has ended.
Clock::duration cpu_time(clockid_t clock);

#if defined(__linux__)
// Moves the thread that made it, within the cores that the user allows it.
class OwnAffinity {
 public:
  void move_to(int core);

 private:
  int core_ = -1;
  cpu_set_t allowed_{}, assigned_{};
};
#endif

// Keeps the workers off the caller's core. In a virtual machine, the kernel often queues a thread
// behind the one that woke it, although another core is idle.
class WorkerAffinity {
 public:
  // Does nothing if the calling thread is on the same core as last time. The workers never leave
  // the cores that the user has allowed them.
  void avoid_callers_core(std::span<std::thread> workers);
  // Whether the caller and every worker can each have a core to themselves.
  bool has_own_cores() const { return has_own_cores_; }

 private:
  friend class StallMigration;

  int avoided_core_ = -1;
  std::atomic<bool> has_own_cores_ = false;
#if defined(__linux__)
  cpu_set_t allowed_{};   // the cores that the user allows the workers
  cpu_set_t assigned_{};  // the same without the caller's core, unless it is the only one
#endif
};

// Another thread, such as a spinning one of PyTorch's, can keep a worker off its core for
// milliseconds. While the caller only waits for that worker, its own core is of better use to the
// worker. This object moves stalled workers there, and its destructor moves them back.
class StallMigration {
 public:
  StallMigration(const WorkerAffinity& affinity, std::span<std::thread> workers)
      : affinity_(affinity), workers_(workers) {}
  ~StallMigration();

  // Call this repeatedly. The workers count as stalled if they have used no CPU time between two
  // checks.
  void migrate_if_stalled();

 private:
  static constexpr std::chrono::microseconds kCheckPeriod{50};

  const WorkerAffinity& affinity_;
  const std::span<std::thread> workers_;
  Clock::time_point next_check_ = Clock::now() + kCheckPeriod;
  std::chrono::nanoseconds last_cpu_time_{-1};
  bool migrated_ = false;
};

}  // namespace fastdt
