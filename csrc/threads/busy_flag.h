// Refuses a second thread, instead of making it wait.
#pragma once

#include <atomic>
#include <chrono>
#include <stdexcept>
#include <thread>

#include "threads/fork.h"

namespace fastdt {

struct BusyError : std::runtime_error {
  BusyError() : runtime_error("another thread is using this policy; give each thread its own") {}
};

class BusyFlag {
 public:
  class Guard {
   public:
    // With `wait`, it does wait, which suits work that takes milliseconds.
    explicit Guard(BusyFlag& flag, bool wait = false) : tag_(flag.tag_) {
      // The tag includes the fork count. A thread that held the flag during a fork does not exist
      // in the child, so its tag must not lock the child out.
      const int own = fork_count() + 1;
      while (tag_.exchange(own) == own) {
        if (!wait) throw BusyError();
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
    }
    Guard(const Guard&) = delete;
    ~Guard() { tag_.store(0, std::memory_order_release); }

   private:
    std::atomic<int>& tag_;
  };

  bool is_held() const { return tag_ == fork_count() + 1; }

 private:
  std::atomic<int> tag_ = 0;
};

}  // namespace fastdt
