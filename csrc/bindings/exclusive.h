// Keeps a second Python thread out of an object whose methods release the GIL.
#pragma once

#include <atomic>
#include <stdexcept>

#include "bindings/gil.h"
#include "threads/fork.h"

namespace fastdt {

class Exclusive {
 public:
  template <typename Work>
  void operator()(bool release_gil, const Work& work) {
    // The tag includes the fork count. A thread that was in here during a fork does not exist in
    // the child, so its tag must not lock the child out.
    const int tag = fork_count() + 1;
    if (user_.exchange(tag) == tag) {
      throw std::runtime_error("another thread is using this policy; give each thread its own");
    }
    struct Release {
      std::atomic<int>& user;
      ~Release() { user = 0; }
    } release{user_};
    release_gil ? without_gil(work) : work();
  }

 private:
  std::atomic<int> user_ = 0;
};

}  // namespace fastdt
