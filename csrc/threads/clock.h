// The clock that times the threads' sleeps and deadlines.
#pragma once

#include <chrono>

namespace fastdt {

using Clock = std::chrono::steady_clock;

}  // namespace fastdt
