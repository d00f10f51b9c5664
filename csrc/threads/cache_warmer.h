// Reads weights back into the last-level cache, from which other programs evict them between calls.
#pragma once

#include <algorithm>
#include <atomic>
#include <span>
#include <vector>

#include "threads/clock.h"

namespace fastdt {

using WeightBlock = std::span<const float>;

class CacheWarmer {
 public:
  // `weights` are in the order in which a call reads them. Only the first kMaxBytes are warmed.
  explicit CacheWarmer(std::span<const WeightBlock> weights) {
    std::size_t room = kMaxBytes / sizeof(float);
    for (const WeightBlock block : weights) {
      if (room > 0) room -= blocks_.emplace_back(block.first(std::min(room, block.size()))).size();
    }
    duration_ = std::chrono::nanoseconds((kMaxBytes - room * sizeof(float)) / kBytesPerNanosecond);
  }

  // An estimate of how long run() takes.
  Clock::duration duration() const { return duration_; }

  // Returns early once `stop` is set.
  void run(const std::atomic<bool>& stop) const {
    constexpr std::size_t kLineFloats = 64 / sizeof(float);
    for (const WeightBlock block : blocks_) {
      for (std::size_t i = 0; i < block.size(); i += kLineFloats) {
        if (stop.load(std::memory_order_relaxed)) return;
        // This is a real load, because the processor drops prefetches while the memory is busy.
        static_cast<void>(*static_cast<const volatile float*>(&block[i]));
      }
    }
  }

 private:
  // Any more than this would be evicted again before the call used it.
  static constexpr std::size_t kMaxBytes = 8 << 20;
  static constexpr std::size_t kBytesPerNanosecond = 20;

  std::vector<WeightBlock> blocks_;
  Clock::duration duration_;
};

}  // namespace fastdt
