// A number that any thread may read while another changes it.
#pragma once

#include <atomic>

namespace fastdt {

// It orders no other memory, so reading and assigning cost what they do for a plain number.
template <typename T>
class Relaxed {
 public:
  Relaxed(T value = {}) : value_(value) {}
  Relaxed(const Relaxed& other) : value_(T{other}) {}

  operator T() const { return value_.load(std::memory_order_relaxed); }
  void operator=(T value) { value_.store(value, std::memory_order_relaxed); }
  void operator=(const Relaxed& other) { *this = T{other}; }
  void operator+=(T n) { value_.fetch_add(n, std::memory_order_relaxed); }

 private:
  static_assert(std::atomic<T>::is_always_lock_free);
  std::atomic<T> value_;
};

}  // namespace fastdt
