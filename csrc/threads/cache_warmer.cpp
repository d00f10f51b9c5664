#include "threads/cache_warmer.h"

#include <pthread.h>

#include <cstdlib>
#include <utility>

#include "threads/affinity.h"

namespace fastdt {

#if defined(__linux__)

namespace {

using namespace std::chrono_literals;

// In a shorter pause, little is evicted.
constexpr auto kMinPause = 500us;
// A last-level cache may keep only what is read repeatedly, so there is time for several passes.
constexpr int kPasses = 3;
// A timer is late by about this much, and by more after a long pause, when the core sleeps deeply.
constexpr auto kLeastDelay = 100us, kMostDelay = 500us;
// The passes go on until the call comes, or is this much overdue.
constexpr auto kOverdue = 100us;
// The caller's CPU time is checked this often, and less often once it has been found not to sleep.
constexpr auto kCheckPeriod = 20ms, kRestWhileBusy = 100ms;

}  // namespace

CacheWarmer::CacheWarmer(const CachedBlocks& blocks, bool busy_wait)
    : blocks_(blocks), busy_wait_(busy_wait) {
  sem_init(&wake_up_, 0, 0);
  thread_ = std::thread(&CacheWarmer::run, this);
}

CacheWarmer::~CacheWarmer() {
  stopping_ = true;
  begin_call();
  sem_post(&wake_up_);
  thread_.join();
  sem_destroy(&wake_up_);
}

void CacheWarmer::expect_call(Clock::time_point now, Clock::duration pause) {
  if (pause < kMinPause || pause > 1s) return;
  clockid_t clock;
  pthread_getcpuclockid(pthread_self(), &clock);
  callers_clock_.store(clock, std::memory_order_relaxed);
  callers_core_.store(sched_getcpu(), std::memory_order_relaxed);
  pause_.store(pause, std::memory_order_relaxed);
  next_call_ = now + pause;
  if (parked_ && parked_.exchange(false)) sem_post(&wake_up_);
}

void CacheWarmer::run() {
  set_up_own_thread("fastdt-cache");
  const sched_param no_priority{};
  if (pthread_setschedparam(pthread_self(), SCHED_IDLE, &no_priority) != 0) return;
  OwnAffinity affinity;
  Clock::time_point served = kNoCall;
  for (int n_misses = 0; !stopping_;) {
    const Clock::time_point call = next_call_;
    if (call != kNoCall && call != served) {
      affinity.move_to(callers_core_);
      serve(served = call);
      n_misses = 0;
    } else if (served != kNoCall && ++n_misses < 8) {  // a call is running, or is late
      sleep_until(Clock::now() + pause_.load() / 4);
    } else {
      parked_ = true;
      if (next_call_.load() == call) sem_wait(&wake_up_);
      parked_ = false;
    }
  }
}

void CacheWarmer::serve(Clock::time_point call) {
  const auto has_come = [&] { return next_call_.load(std::memory_order_relaxed) != call; };
  const Clock::duration pause = pause_;
  const auto delay = std::min<Clock::duration>(kLeastDelay + pause / 64, kMostDelay);
  if (!busy_wait_) sleep_until(call - std::min(delay + kPasses * blocks_.duration(), pause / 4));
  while (!has_come() && (busy_wait_ || Clock::now() < call + kOverdue)) {
    if (caller_is_busy()) return sleep_until(Clock::now() + kRestWhileBusy);
    blocks_.warm(has_come);
  }
}

// A caller that never sleeps keeps its core awake, and would now and then lose it to this thread.
bool CacheWarmer::caller_is_busy() {
  const Clock::time_point now = Clock::now();
  if (now - last_check_ < kCheckPeriod) return false;
  const Clock::duration used = cpu_time(callers_clock_);
  const Clock::duration more = used - std::exchange(callers_cpu_time_, used);
  return 4 * more > 3 * (now - std::exchange(last_check_, now));
}

void CacheWarmer::sleep_until(Clock::time_point time) {
  const auto [seconds, nanoseconds] = std::lldiv(time.time_since_epoch() / 1ns, 1s / 1ns);
  const timespec until{seconds, nanoseconds};
  // expect_call() may post just after run() has stopped waiting. That must not end this sleep.
  while (!stopping_ && sem_clockwait(&wake_up_, CLOCK_MONOTONIC, &until) == 0) continue;
}

#else

CacheWarmer::CacheWarmer(const CachedBlocks& blocks, bool busy_wait)
    : blocks_(blocks), busy_wait_(busy_wait) {}
CacheWarmer::~CacheWarmer() = default;
void CacheWarmer::expect_call(Clock::time_point, Clock::duration) {}

#endif

}  // namespace fastdt
