// Lets an object find out that the process has forked.
#pragma once

#include <pthread.h>

#include <atomic>

namespace fastdt {

// Returns a number that is larger in the child of a fork than in its parent. Only the thread that
// forked exists in the child, so whatever the other threads held there will never be released.
inline int fork_count() {
  static std::atomic<int> count = 0;
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++count; });
  return count.load(std::memory_order_relaxed);
}

}  // namespace fastdt
