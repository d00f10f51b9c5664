// Counters that the control loop writes, and that any thread may read or clear.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "threads/clock.h"
#include "threads/relaxed.h"

namespace fastdt {

using Counter = Relaxed<std::uint64_t>;

// fastdt.health.Health documents the counters. Times are in seconds.
class Health {
 public:
  // With a `deadline` of 0, no call misses it.
  Health(int n_channels, double deadline);

  // Counts a call that began at `start`, and has now given its actions.
  void count_call(Clock::time_point start);
  void clear();

  std::uint64_t steps() const;
  double latency_quantile(double share) const;
  double latency_max() const { return 1e-9 * longest_; }

  Counter deadline_misses, late_prefills, dropped_frames, out_of_range, swaps;
  std::vector<Counter> out_of_range_by_channel;

 private:
  // Each doubling of the nanoseconds is cut into 2^kFineBits buckets. The last ends at 18 minutes.
  static constexpr int kFineBits = 5, kMostBits = 40;

  const double deadline_;
  Counter longest_;
  std::array<Counter, (kMostBits - kFineBits + 1) << kFineBits> buckets_;
};

}  // namespace fastdt
