#include "threads/affinity.h"

#include <pthread.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>
#include <utility>

namespace fastdt {

void set_up_own_thread(const char* name) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);  // Ctrl-C must interrupt the user's thread
#if defined(__linux__)
  pthread_setname_np(pthread_self(), name);
#endif
}

Clock::duration cpu_time(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

#if defined(__linux__)

namespace {

std::chrono::nanoseconds total_cpu_time(std::span<std::thread> workers) {
  std::chrono::nanoseconds total{};
  for (std::thread& worker : workers) {
    clockid_t clock;
    if (pthread_getcpuclockid(worker.native_handle(), &clock) == 0) total += cpu_time(clock);
  }
  return total;
}

void set_affinity(std::span<std::thread> workers, const cpu_set_t& cores) {
  for (std::thread& worker : workers) {
    pthread_setaffinity_np(worker.native_handle(), sizeof cores, &cores);
  }
}

// A worker to which the user has given a real-time policy keeps it.
void set_scheduling_policy(std::span<std::thread> workers, int policy) {
  for (std::thread& worker : workers) {
    int current;
    sched_param priority;
    pthread_getschedparam(worker.native_handle(), &current, &priority);
    if (current == SCHED_OTHER || current == SCHED_BATCH) {
      pthread_setschedparam(worker.native_handle(), policy, &priority);
    }
  }
}

}  // namespace

void ask_for_short_time_slices() {
  struct {  // the kernel's sched_attr, which older C libraries do not declare
    std::uint32_t size, policy;
    std::uint64_t flags;
    std::int32_t nice, priority;
    std::uint64_t runtime, deadline, period;
  } attributes{};
  if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) != 0) return;
  if (attributes.policy != SCHED_OTHER) return;
  attributes.runtime = 650'000;  // nanoseconds: under every default, and enough for a small prefill
  syscall(SYS_sched_setattr, 0, &attributes, 0);
}

void OwnAffinity::move_to(int core) {
  cpu_set_t current;
  if (core < 0 || core >= CPU_SETSIZE || (core == core_ && core == sched_getcpu())) return;
  if (sched_getaffinity(0, sizeof current, &current) != 0) return;
  // Any set other than the one last assigned here is the user's choice.
  if (!CPU_EQUAL(&current, &assigned_)) allowed_ = current;
  assigned_ = allowed_;
  if (CPU_ISSET(core_ = core, &allowed_)) {
    CPU_ZERO(&assigned_);
    CPU_SET(core, &assigned_);
  }
  sched_setaffinity(0, sizeof assigned_, &assigned_);
}

void WorkerAffinity::avoid_callers_core(std::span<std::thread> workers) {
  const int core = sched_getcpu();
  if (core == avoided_core_ || core >= CPU_SETSIZE || workers.empty()) return;
  avoided_core_ = core;
  cpu_set_t current;
  if (pthread_getaffinity_np(workers[0].native_handle(), sizeof current, &current)) return;
  // Any set other than the one last assigned here is the user's choice.
  if (!CPU_EQUAL(&current, &assigned_)) allowed_ = current;
  assigned_ = allowed_;
  if (core >= 0 && CPU_COUNT(&allowed_) > 1) CPU_CLR(core, &assigned_);
  const bool shares_core = core >= 0 && CPU_ISSET(core, &assigned_);
  has_own_cores_ = !shares_core && CPU_COUNT(&assigned_) >= std::ssize(workers);
  set_affinity(workers, assigned_);
  // Under SCHED_BATCH, a worker that wakes up does not preempt the caller.
  set_scheduling_policy(workers, shares_core ? SCHED_BATCH : SCHED_OTHER);
}

StallMigration::~StallMigration() {
  if (migrated_) set_affinity(workers_, affinity_.assigned_);
}

void StallMigration::migrate_if_stalled() {
  if (!affinity_.has_own_cores() || migrated_ || Clock::now() < next_check_) return;
  next_check_ = Clock::now() + kCheckPeriod;
  const auto used = total_cpu_time(workers_);
  if (std::exchange(last_cpu_time_, used) != used) return;
  const int core = sched_getcpu();
  if (core < 0 || core >= CPU_SETSIZE || !CPU_ISSET(core, &affinity_.allowed_)) return;
  cpu_set_t current{}, callers{};
  pthread_getaffinity_np(workers_[0].native_handle(), sizeof current, &current);
  if (!CPU_EQUAL(&current, &affinity_.assigned_)) return;  // the user has since moved the workers
  CPU_SET(core, &callers);
  set_affinity(workers_, callers);
  migrated_ = true;
}

#else

void ask_for_short_time_slices() {}
void WorkerAffinity::avoid_callers_core(std::span<std::thread>) {}
StallMigration::~StallMigration() = default;
void StallMigration::migrate_if_stalled() {}

#endif

}  // namespace fastdt
