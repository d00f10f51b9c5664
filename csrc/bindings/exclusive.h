// Keeps a second Python thread out of an object whose methods release the GIL.
#pragma once

#include "bindings/gil.h"
#include "threads/busy_flag.h"

namespace fastdt {

class Exclusive {
 public:
  template <typename Work>
  void operator()(bool release_gil, const Work& work) {
    const BusyFlag::Guard guard(busy_);
    release_gil ? without_gil(work) : work();
  }

 private:
  BusyFlag busy_;
};

}  // namespace fastdt
