// The threads of one engine: they share out a call's tasks, and run one job between calls.
#pragma once

#include <sched.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <span>
#include <thread>
#include <vector>

namespace fastdt {

using Clock = std::chrono::steady_clock;
using Block = std::span<const float>;

// Members are numbered: the caller is 0 and the workers follow. One member leads at a time, the
// caller between recall() and post(), and otherwise the worker that runs the job. A leader never
// depends on a worker turning up, only on tasks that one has already claimed.
class Team {
 public:
  // A worker fetches the first of a call's `weights` ahead of it.
  Team(int n_workers, std::function<void(int member)> job, std::span<const Block> weights);
  ~Team();

  // Has a worker run the job. `pause` is how long the caller will probably be away, and
  // `rallies` whether it will then want help.
  void post(Clock::duration pause, bool rallies);
  // Returns once the job is not running. A job that has not begun is dropped.
  void recall(bool help);
  // Tells the running job to stop at its next convenient point.
  bool recalled() const { return recalled_.load(std::memory_order_relaxed); }
  // For the job, with nothing to do: whether it is recalled by then.
  bool recalled_by(Clock::time_point deadline) const;

  // Keeps the workers off the calling thread's core. In a virtual machine the scheduler often
  // queues a woken thread behind its waker, although another core is idle.
  void keep_apart();

  // Between these, workers stay awake and take tasks.
  void rally();
  void dismiss() { rallied_ = false; }

  // Runs task(index, member) for every index below n_tasks.
  template <typename Task>
  void share(int n_tasks, int leader, const Task& task) {
    task_ = &task;
    call_ = [](const void* task, int index, int member) {
      (*static_cast<const Task*>(task))(index, member);
    };
    run_shared(n_tasks, leader);
  }

 private:
  enum class Job { kNone, kPosted, kRunning };

  // Waking a thread costs the caller a third of a small model's step. In a steady loop the worker
  // instead sets its own alarm for when the next job is due.
  struct Rhythm {
    Clock::time_point due;
    Clock::duration slack;  // how late the job can begin without harm; zero: no alarm
    std::optional<Clock::time_point> rally;  // when to be awake for the next call
  };

  void work(int member);
  void sleep(Rhythm rhythm);
  void nap(Clock::time_point until);
  void warm_up() const;
  void run_shared(int n_tasks, int leader);
  bool take_task(int member);
  bool wanted() const { return stopping_ || rallied_ || job_state_ == Job::kPosted; }
  void wake(bool everyone);
  void stop();

  std::function<void(int)> job_;
  std::vector<Block> warmed_;
  Clock::duration warming_time_{};
  std::atomic<Job> job_state_ = Job::kNone;
  std::atomic<bool> recalled_ = false, rallied_ = false, stopping_ = false;
  std::atomic<bool> apart_ = false;  // every member can have a core of its own
  std::atomic<int> n_asleep_ = 0;
  std::atomic<Clock::time_point> next_alarm_ = Clock::time_point::max();
  // Handed back and forth with the job.
  Rhythm rhythm_{};
  Clock::time_point last_post_{};
  Clock::duration job_duration_{};

  alignas(64) std::atomic<int> n_unclaimed_ = 0;
  std::atomic<int> n_unfinished_ = 0;
  int n_tasks_ = 0;
  const void* task_ = nullptr;
  void (*call_)(const void*, int, int) = nullptr;

  alignas(64) std::mutex mutex_;
  std::condition_variable bell_;
  std::vector<std::thread> workers_;
  int avoided_core_ = -1;
#if defined(__linux__)
  cpu_set_t allowed_{}, assigned_{};  // the workers' cores, before and after avoiding one
#endif
};

// Changes in the child of a fork, where no Team's workers exist any more.
int fork_count();

}  // namespace fastdt
