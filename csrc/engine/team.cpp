#include "engine/team.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>

#include <algorithm>
#include <utility>

namespace fastdt {
namespace {

using namespace std::chrono_literals;

// A sleeping core is slow to wake, so a helper gets up this long before a call, and waits as long
// after.
constexpr auto kEarly = 200us;
// Before that it refills the shared cache, which a pause leaves to others. Any more than this is
// pushed out again before it is used.
constexpr std::size_t kWarmedBytes = 8 << 20, kBytesPerNanosecond = 20;

// Waits for another thread: keenly at first, then giving way in case it needs this core.
class Backoff {
 public:
  // If the other thread has a core of its own, giving way only helps a stranger to a whole time
  // slice. PyTorch's workers, for one, spin for milliseconds after each operation.
  explicit Backoff(bool apart = false) : n_keen_(apart ? 32768 : 256) {}

  void pause() {
    if (++n_pauses_ < n_keen_) {
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("yield");
#endif
    } else if (n_pauses_ < n_keen_ + 8192) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(20us);  // a real-time thread's yield never favours a normal one
    }
  }
  void reset() { n_pauses_ = 0; }

 private:
  long n_keen_, n_pauses_ = 0;
};

#if defined(__linux__)
// While the caller waits, lends its core to workers that another thread keeps off their own, as
// PyTorch's do when they spin.
class Loan {
 public:
  Loan(std::span<std::thread> workers, const cpu_set_t& allowed, const cpu_set_t& own)
      : workers_(workers), allowed_(allowed), own_(own) {}
  ~Loan() {
    if (made_) move_to(own_);
  }

  void make_if_stalled() {
    if (made_ || Clock::now() < next_look_) return;
    next_look_ = Clock::now() + kPatience;
    if (const auto time = processor_time(); std::exchange(last_time_, time) != time) return;
    const int core = sched_getcpu();
    if (core < 0 || core >= CPU_SETSIZE || !CPU_ISSET(core, &allowed_)) return;
    cpu_set_t current{}, ours{};
    pthread_getaffinity_np(workers_[0].native_handle(), sizeof current, &current);
    if (!CPU_EQUAL(&current, &own_)) return;  // the user has chosen anew
    CPU_SET(core, &ours);
    move_to(ours);
    made_ = true;
  }

 private:
  static constexpr auto kPatience = 50us;

  std::chrono::nanoseconds processor_time() const {
    std::chrono::nanoseconds total{};
    for (std::thread& worker : workers_) {
      clockid_t clock;
      timespec time{};
      if (pthread_getcpuclockid(worker.native_handle(), &clock) == 0) clock_gettime(clock, &time);
      total += std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
    }
    return total;
  }
  void move_to(const cpu_set_t& cores) const {
    for (std::thread& worker : workers_) {
      pthread_setaffinity_np(worker.native_handle(), sizeof cores, &cores);
    }
  }

  const std::span<std::thread> workers_;
  const cpu_set_t &allowed_, &own_;
  Clock::time_point next_look_ = Clock::now() + kPatience;
  std::chrono::nanoseconds last_time_{-1};
  bool made_ = false;
};
#endif

void become_worker() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);  // Ctrl-C must interrupt the user's thread
#if defined(__linux__)
  pthread_setname_np(pthread_self(), "fastdt");
#endif
}

}  // namespace

Team::Team(int n_workers, std::function<void(int)> job, std::span<const Block> weights)
    : job_(std::move(job)) {
  std::size_t room = kWarmedBytes / sizeof(float);
  for (const Block block : weights) {
    if (room > 0) room -= warmed_.emplace_back(block.first(std::min(room, block.size()))).size();
  }
  warming_time_ =
      std::chrono::nanoseconds((kWarmedBytes - room * sizeof(float)) / kBytesPerNanosecond);
  try {
    for (int member = 1; member <= n_workers; ++member) {
      workers_.emplace_back(&Team::work, this, member);
    }
  } catch (...) {
    stop();
    throw;
  }
}

Team::~Team() { stop(); }

void Team::stop() {
  recalled_ = stopping_ = true;
  wake(true);
  for (std::thread& worker : workers_) worker.join();
}

void Team::wake(bool everyone) {
  if (n_asleep_ == 0) return;
  // A worker that has counted itself asleep holds the lock until it really waits.
  mutex_.lock();
  mutex_.unlock();
  everyone ? bell_.notify_all() : bell_.notify_one();
}

void Team::post(Clock::duration pause, bool rallies) {
  const Clock::time_point now = Clock::now();
  const Clock::duration slack = std::min<Clock::duration>((pause - job_duration_) / 4, 500us);
  const bool steady = slack >= 100us && pause < 1s;  // alarms are no more precise than that
  rhythm_ = steady ? Rhythm{now + (now - last_post_), slack} : Rhythm{};
  if (steady && rallies && pause > 20 * kEarly) rhythm_.rally = now + pause;
  last_post_ = now;
  job_state_ = Job::kPosted;
  if (!steady || next_alarm_.load() > now + slack) wake(false);
}

void Team::recall(bool help) {
  Job state = Job::kPosted;
  if (job_state_.compare_exchange_strong(state, Job::kNone) || state == Job::kNone) return;
  recalled_ = true;
#if defined(__linux__)
  Loan loan(workers_, allowed_, assigned_);
#endif
  for (Backoff backoff; job_state_ != Job::kNone;) {
    help&& take_task(0) ? backoff.reset() : backoff.pause();
#if defined(__linux__)
    if (apart_) loan.make_if_stalled();
#endif
  }
  recalled_ = false;
}

bool Team::recalled_by(Clock::time_point deadline) const {
  for (Backoff backoff(apart_); !recalled() && Clock::now() < deadline;) backoff.pause();
  return recalled();
}

void Team::keep_apart() {
#if defined(__linux__)
  const int core = sched_getcpu();
  if (core == avoided_core_ || core >= CPU_SETSIZE || workers_.empty()) return;
  avoided_core_ = core;
  cpu_set_t current;
  if (pthread_getaffinity_np(workers_[0].native_handle(), sizeof current, &current)) return;
  if (!CPU_EQUAL(&current, &assigned_)) allowed_ = current;  // the user's choice, perhaps new
  assigned_ = allowed_;
  if (core >= 0 && CPU_COUNT(&allowed_) > 1) CPU_CLR(core, &assigned_);
  // A batch thread does not take the core from its waker. A real-time policy is left as it is.
  const bool give_way = core >= 0 && CPU_ISSET(core, &assigned_);
  apart_ = !give_way && CPU_COUNT(&assigned_) >= std::ssize(workers_);
  for (std::thread& worker : workers_) {
    pthread_setaffinity_np(worker.native_handle(), sizeof assigned_, &assigned_);
    int policy;
    sched_param priority;
    pthread_getschedparam(worker.native_handle(), &policy, &priority);
    if (policy == SCHED_OTHER || policy == SCHED_BATCH) {
      pthread_setschedparam(worker.native_handle(), give_way ? SCHED_BATCH : SCHED_OTHER,
                            &priority);
    }
  }
#endif
}

void Team::rally() {
  rallied_ = true;
  wake(true);
}

bool Team::take_task(int member) {
  int left = n_unclaimed_.load(std::memory_order_relaxed);
  while (left > 0) {
    // The task is read only after the claim, which keeps its leader waiting.
    if (n_unclaimed_.compare_exchange_weak(left, left - 1, std::memory_order_acquire)) {
      call_(task_, n_tasks_ - left, member);
      n_unfinished_.fetch_sub(1, std::memory_order_release);
      return true;
    }
  }
  return false;
}

void Team::run_shared(int n_tasks, int leader) {
  n_tasks_ = n_tasks;
  n_unfinished_.store(n_tasks, std::memory_order_relaxed);
  n_unclaimed_.store(n_tasks, std::memory_order_release);
  while (take_task(leader)) continue;
  for (Backoff backoff(apart_); n_unfinished_.load(std::memory_order_acquire) > 0;) backoff.pause();
}

void Team::sleep(Rhythm rhythm) {
  std::unique_lock lock(mutex_);
  ++n_asleep_;
  if (rhythm.slack > 0us) {
    constexpr int kAlarms = 4;  // and then none, so that an idle policy uses no CPU
    for (int i = 0; i < kAlarms && !wanted(); ++i) {
      next_alarm_ = rhythm.due + rhythm.slack / 4 + i * (rhythm.slack * 3 / 4);
      bell_.wait_until(lock, next_alarm_.load(), [this] { return wanted(); });
    }
    next_alarm_ = Clock::time_point::max();
  }
  bell_.wait(lock, [this] { return wanted(); });
  --n_asleep_;
}

void Team::nap(Clock::time_point until) {
  std::unique_lock lock(mutex_);
  ++n_asleep_;
  bell_.wait_until(lock, until, [this] { return wanted(); });
  --n_asleep_;
}

void Team::warm_up() const {
  constexpr std::size_t kLine = 64 / sizeof(float);
  for (const Block block : warmed_) {
    for (std::size_t i = 0; i < block.size(); i += kLine) {
      if (rallied_.load(std::memory_order_relaxed)) return;
      // A real load, since a prefetch is dropped while the memory is busy.
      static_cast<void>(*static_cast<const volatile float*>(&block[i]));
    }
  }
}

void Team::work(int member) {
  become_worker();
  // In a tight loop the next call comes sooner than a sleeping thread could wake.
  constexpr auto kLinger = 100us;
  Clock::time_point awake_until{};
  Rhythm rhythm{};
  for (Backoff backoff; !stopping_;) {
    if (take_task(member)) {
      backoff.reset();
    } else if (Job posted = Job::kPosted;
               job_state_ == posted && job_state_.compare_exchange_strong(posted, Job::kRunning)) {
      const Clock::time_point start = Clock::now();
      job_(member);
      job_duration_ = Clock::now() - start;
      rhythm = rhythm_;
      if (recalled()) awake_until = Clock::now() + kLinger;  // the caller may want help
      job_state_ = Job::kNone;
    } else if (rallied_) {
      awake_until = Clock::now() + kLinger;
      backoff.pause();
    } else if (Clock::now() < awake_until) {
      backoff.pause();
    } else if (const auto due = std::exchange(rhythm.rally, {})) {
      nap(*due - kEarly - warming_time_);
      warm_up();
      awake_until = std::min(*due, Clock::now() + kEarly) + kEarly;
      backoff = Backoff(apart_);
    } else {
      sleep(std::exchange(rhythm, {}));
      backoff = Backoff(apart_);
    }
  }
}

int fork_count() {
  static std::atomic<int> count = 0;
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++count; });
  return count.load(std::memory_order_relaxed);
}

}  // namespace fastdt
