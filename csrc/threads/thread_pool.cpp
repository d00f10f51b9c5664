#include "threads/thread_pool.h"

#include <algorithm>
#include <utility>

#include "threads/backoff.h"

namespace fastdt {
namespace {

using namespace std::chrono_literals;

// A sleeping core is slow to wake, so a worker that expects a call spins from this long before it
// until this long after it.
constexpr auto kCallMargin = 200us;
// A worker spins for this long after its work, because in a tight loop the next call comes sooner
// than a sleeping thread could wake.
constexpr auto kSpinAfterWork = 100us;
// Bounds on how late a job may start. Timers cannot meet a smaller tolerance than the first.
constexpr auto kMinTolerance = 100us, kMaxTolerance = 500us;
constexpr int kTimersPerSleep = 4;

}  // namespace

ThreadPool::ThreadPool(int n_workers, std::function<void(int)> job, const CachedBlocks& blocks,
                       bool busy_wait)
    : job_(std::move(job)), blocks_(blocks), busy_wait_(busy_wait) {
  try {
    for (int thread = 1; thread <= n_workers; ++thread) {
      workers_.emplace_back(&ThreadPool::worker_loop, this, thread);
    }
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  cancel_requested_ = stopping_ = true;
  notify(/*all=*/true);
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::submit_job(Clock::duration pause, bool wake_before_call) {
  const Clock::time_point now = Clock::now();
  // The job may start late by a quarter of its slack, the pause minus its duration. After a pause
  // of a second, a system call no longer matters.
  const auto tolerance = std::min<Clock::duration>((pause - job_duration_) / 4, kMaxTolerance);
  const bool use_timer = tolerance >= kMinTolerance && pause < 1s;
  schedule_ = use_timer ? WakeSchedule{now + (now - last_submit_), tolerance} : WakeSchedule{};
  // In a shorter pause, the spinning before the call would take too large a part of a core.
  if (use_timer && wake_before_call && pause > 20 * kCallMargin) schedule_.next_call = now + pause;
  last_submit_ = now;
  job_state_ = JobState::kSubmitted;
  if (!use_timer || next_timer_.load() > now + tolerance) notify(/*all=*/false);
}

bool ThreadPool::cancel_job(bool run_tasks) {
  JobState state = JobState::kSubmitted;
  if (job_state_.compare_exchange_strong(state, JobState::kNone) || state == JobState::kNone) {
    return false;
  }
  cancel_requested_ = true;
  StallMigration migration(affinity_, workers_);
  for (Backoff backoff; job_state_ != JobState::kNone;) {
    if (run_tasks && try_run_task(0)) {
      backoff.reset();
    } else {
      backoff.pause();
    }
    migration.migrate_if_stalled();
  }
  cancel_requested_ = false;
  return true;
}

bool ThreadPool::wait_for_cancel(Clock::time_point deadline) const {
  Backoff backoff(affinity_.has_own_cores());
  while (!cancel_requested() && Clock::now() < deadline) backoff.pause();
  return cancel_requested();
}

void ThreadPool::wake_workers() {
  stay_awake_ = true;
  notify(/*all=*/true);
}

void ThreadPool::notify(bool all) {
  if (n_asleep_ == 0) return;
  // A worker holds the lock from when it counts itself asleep until it really waits. Taking the
  // lock here keeps the notification from falling into that gap, where it would be lost.
  sleep_mutex_.lock();
  sleep_mutex_.unlock();
  all ? wake_up_.notify_all() : wake_up_.notify_one();
}

void ThreadPool::run_all_tasks(int n_tasks, int owner) {
  n_tasks_ = n_tasks;
  n_unfinished_.store(n_tasks, std::memory_order_relaxed);
  n_unclaimed_.store(n_tasks, std::memory_order_release);
  while (try_run_task(owner)) continue;
  Backoff backoff(affinity_.has_own_cores());
  while (n_unfinished_.load(std::memory_order_acquire) > 0) backoff.pause();
}

bool ThreadPool::try_run_task(int thread) {
  int left = n_unclaimed_.load(std::memory_order_relaxed);
  while (left > 0) {
    // task_ is read only after the claim. From then on it stays valid, because the owner waits for
    // every claimed task to finish.
    if (n_unclaimed_.compare_exchange_weak(left, left - 1, std::memory_order_acquire)) {
      invoke_task_(task_, n_tasks_ - left, thread);
      n_unfinished_.fetch_sub(1, std::memory_order_release);
      return true;
    }
  }
  return false;
}

// The branches are the header's five actions, in order.
void ThreadPool::worker_loop(int thread) {
  set_up_own_thread("fastdt");
  ask_for_short_time_slices();
  Clock::time_point spin_until{};
  WakeSchedule schedule{};
  for (Backoff backoff; !stopping_;) {
    if (try_run_task(thread)) {
      backoff.reset();
    } else if (JobState submitted = JobState::kSubmitted;
               job_state_ == submitted &&
               job_state_.compare_exchange_strong(submitted, JobState::kRunning)) {
      const Clock::time_point start = Clock::now();
      job_(thread);
      job_duration_ = Clock::now() - start;
      schedule = schedule_;
      if (cancel_requested()) spin_until = Clock::now() + kSpinAfterWork;
      job_state_ = JobState::kNone;
    } else if (const bool awake = stay_awake_; awake || Clock::now() < spin_until) {
      if (awake) spin_until = Clock::now() + kSpinAfterWork;
      backoff.pause();
    } else if (const auto next_call = std::exchange(schedule.next_call, {})) {
      sleep_until(*next_call - kCallMargin - blocks_.duration());
      blocks_.warm([this] { return worker_needed(); });
      spin_until = std::min(*next_call, Clock::now() + kCallMargin) + kCallMargin;
      backoff = Backoff(affinity_.has_own_cores());
    } else if (busy_wait_) {
      spin_until_needed(Clock::time_point::max());
    } else {
      sleep_until_needed(std::exchange(schedule, {}));
      backoff = Backoff(affinity_.has_own_cores());
    }
  }
}

void ThreadPool::spin_until_needed(Clock::time_point latest) const {
  while (busy_wait_ && !worker_needed() && Clock::now() < latest) {
    affinity_.has_own_cores() ? spin_once() : std::this_thread::yield();
  }
}

void ThreadPool::sleep_until(Clock::time_point time) {
  if (busy_wait_) return spin_until_needed(time);
  std::unique_lock lock(sleep_mutex_);
  ++n_asleep_;
  wake_up_.wait_until(lock, time, [this] { return worker_needed(); });
  --n_asleep_;
}

void ThreadPool::sleep_until_needed(WakeSchedule schedule) {
  std::unique_lock lock(sleep_mutex_);
  ++n_asleep_;
  if (schedule.tolerance > 0us) {
    // The timers begin just after the job is due, and lie less than the tolerance apart. So a job
    // that is submitted at any time among them starts soon enough.
    for (int i = 0; i < kTimersPerSleep && !worker_needed(); ++i) {
      next_timer_ = schedule.next_job + schedule.tolerance / 4 + i * (schedule.tolerance * 3 / 4);
      wake_up_.wait_until(lock, next_timer_.load(), [this] { return worker_needed(); });
    }
    next_timer_ = Clock::time_point::max();
  }
  wake_up_.wait(lock, [this] { return worker_needed(); });
  --n_asleep_;
}

}  // namespace fastdt
