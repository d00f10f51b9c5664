// The worker threads of one engine, and the protocol between them and the user's thread.
//
// The user's thread is "the caller", and has index 0. The workers have the indices from 1 on. They
// do two kinds of work:
//
//   - The job is one fixed function, which one worker runs between two calls of the engine. It is
//     the prefill of the next window: see prefill_scheduler.h.
//   - Tasks are the iterations of a parallel_for(). Any thread that is awake may claim one.
//
// WHO OWNS THE ENGINE
//
// No lock guards the engine. One thread owns it at a time, and the job's state says which. Only the
// owner may call parallel_for(), and other threads touch the engine only inside its tasks.
//
//   State        Owner              Who changes the state                    Next state
//   kNone        the caller         the caller, in submit_job()              kSubmitted
//   kSubmitted   nobody             a worker, which starts the job           kRunning
//                                   or the caller, in cancel_job()           kNone
//   kRunning     the job's worker   that worker, when the job returns        kNone
//
// Both ways out of kSubmitted are a compare-and-swap, so exactly one of them happens. If
// cancel_job() finds the job running, it sets a flag that the job polls, and waits for kNone.
//
// So one call of an engine goes like this:
//
//   pool.cancel_job(...);    // The caller now owns the engine.
//   pool.wake_workers();     // These three lines are for work that is worth sharing.
//   pool.parallel_for(...);
//   pool.allow_sleep();
//   pool.submit_job(...);    // The caller must now leave the engine alone.
//
// No thread ever waits for a worker to wake up. A job that has not started is dropped, and the
// owner runs every task that nobody else has claimed. A late worker therefore costs only time.
//
// WHAT A WORKER DOES
//
// A worker loops, and each time takes the first of these actions that applies:
//
//   1. Running a task, if there is one to claim.
//   2. Running the job, if it is submitted.
//   3. Spinning, from wake_workers() until shortly after allow_sleep(). It also spins briefly after
//      a cancelled job, and around the time of an expected call, since tasks may then follow.
//   4. Sleeping until just before the next call, if submit_job() asked for that. It then reads the
//      weights into the cache, and spins.
//   5. Sleeping until it is needed, which means that a job is submitted, wake_workers() is called,
//      or the pool is destroyed. These also cut short the sleep of action 4.
//
// Waking a worker takes a system call, which adds a third to a small model's step. So when calls
// come at a steady rate, the worker in action 5 sets a timer for when the next job is due, and
// submit_job() wakes nobody if that timer will fire soon enough. After a few timers that find no
// job the worker sets no more, so an idle engine uses no CPU. With `busy_wait`, the workers spin
// wherever they would sleep.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "threads/affinity.h"
#include "threads/cached_blocks.h"
#include "threads/clock.h"

namespace fastdt {

class ThreadPool {
 public:
  // `job` gets the index of the thread that runs it. `blocks` must outlive the pool.
  ThreadPool(int n_workers, std::function<void(int thread)> job, const CachedBlocks& blocks,
             bool busy_wait);
  ~ThreadPool();

  // For the caller.

  // Has a worker run the job. The next call is expected after `pause`. With `wake_before_call`,
  // that worker tries to be awake for it, with the weights in the cache.
  void submit_job(Clock::duration pause, bool wake_before_call);
  // Returns once the job is not running, and says whether it was. With `run_tasks`, the caller
  // helps with the job's tasks while it waits.
  bool cancel_job(bool run_tasks);
  void avoid_callers_core() { affinity_.avoid_callers_core(workers_); }

  // For any thread.

  void stop_busy_waiting() { busy_wait_ = false; }

  // For the job.

  // Whether the job should return at its next convenient point.
  bool cancel_requested() const { return cancel_requested_.load(std::memory_order_relaxed); }
  // Spins until cancel_requested() or until `deadline`, and returns cancel_requested().
  bool wait_for_cancel(Clock::time_point deadline) const;

  // For whichever thread owns the engine.

  // Wakes all workers, and keeps them awake until allow_sleep().
  void wake_workers();
  void allow_sleep() { stay_awake_ = false; }

  // Runs task(index, thread) for every index below `n_tasks`, and returns when all have finished.
  // `owner` is the calling thread's index. Tasks must not throw, or call parallel_for() themselves.
  template <typename Task>
  void parallel_for(int n_tasks, int owner, const Task& task) {
    task_ = &task;
    invoke_task_ = [](const void* task, int index, int thread) {
      (*static_cast<const Task*>(task))(index, thread);
    };
    run_all_tasks(n_tasks, owner);
  }

 private:
  enum class JobState { kNone, kSubmitted, kRunning };

  // When the worker that runs a job should next wake up by itself.
  struct WakeSchedule {
    Clock::time_point next_job;
    Clock::duration tolerance;  // how late a job can start without harm; zero sets no timer
    std::optional<Clock::time_point> next_call;  // set if the worker should be awake for it
  };

  void worker_loop(int thread);
  void spin_until_needed(Clock::time_point latest) const;
  void sleep_until(Clock::time_point time);
  void sleep_until_needed(WakeSchedule schedule);
  bool worker_needed() const {
    return stopping_ || stay_awake_ || job_state_ == JobState::kSubmitted;
  }
  void notify(bool all);
  void run_all_tasks(int n_tasks, int owner);
  bool try_run_task(int thread);
  void stop();

  std::function<void(int)> job_;
  const CachedBlocks& blocks_;
  std::atomic<bool> busy_wait_;
  std::atomic<JobState> job_state_ = JobState::kNone;
  std::atomic<bool> cancel_requested_ = false, stay_awake_ = false, stopping_ = false;
  std::atomic<int> n_asleep_ = 0;
  std::atomic<Clock::time_point> next_timer_ = Clock::time_point::max();

  // Only the engine's owner touches these three.
  WakeSchedule schedule_{};
  Clock::time_point last_submit_{};
  Clock::duration job_duration_{};

  // The parallel_for() in progress. Spinning workers poll it, so it has a cache line of its own.
  alignas(64) std::atomic<int> n_unclaimed_ = 0;
  std::atomic<int> n_unfinished_ = 0;
  int n_tasks_ = 0;
  const void* task_ = nullptr;
  void (*invoke_task_)(const void*, int, int) = nullptr;

  alignas(64) std::mutex sleep_mutex_;
  std::condition_variable wake_up_;
  std::vector<std::thread> workers_;
  WorkerAffinity affinity_;
};

}  // namespace fastdt
