// Waiting for another thread without a lock.
#pragma once

#include <chrono>
#include <thread>

namespace fastdt {

inline void spin_once() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Call pause() on each turn of a loop that polls. It spins at first, then yields in case the other
// thread needs this core, and at last sleeps.
class Backoff {
 public:
  // If the other thread has its own core, this one spins for longer. A yield would then only hand
  // a whole time slice to an unrelated thread, such as one of PyTorch's, which spin for
  // milliseconds after each operation.
  explicit Backoff(bool other_has_own_core = false) : n_spins_(other_has_own_core ? 32768 : 256) {}

  void pause() {
    if (++n_pauses_ < n_spins_) {
      spin_once();
    } else if (n_pauses_ < n_spins_ + kYields) {
      std::this_thread::yield();
    } else {
      // When a real-time thread yields, a thread of normal priority still does not get the core.
      std::this_thread::sleep_for(std::chrono::microseconds(20));
    }
  }
  void reset() { n_pauses_ = 0; }

 private:
  static constexpr long kYields = 8192;

  long n_spins_, n_pauses_ = 0;
};

}  // namespace fastdt
