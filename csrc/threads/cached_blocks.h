// The memory that a call reads, and from which other programs evict it between calls.
#pragma once

#include <algorithm>
#include <ranges>
#include <span>
#include <vector>

#include "threads/clock.h"

namespace fastdt {

using Block = std::span<const float>;

class CachedBlocks {
 public:
  // `blocks` are in the order in which a call reads them. Only the first kMaxBytes are kept.
  explicit CachedBlocks(std::span<const Block> blocks) {
    std::size_t room = kMaxBytes / sizeof(float);
    for (const Block block : blocks) {
      if (room > 0) room -= blocks_.emplace_back(block.first(std::min(room, block.size()))).size();
    }
    duration_ = std::chrono::nanoseconds((kMaxBytes - room * sizeof(float)) / kBytesPerNanosecond);
  }

  // An estimate of how long warm() takes.
  Clock::duration duration() const { return duration_; }

  // Reads them into this core's caches, until `stop()`. It begins with the last block, so that the
  // first ones end up nearest. The values are unused, so another thread may be writing them.
  template <typename Stop>
  __attribute__((no_sanitize("thread"))) void warm(const Stop& stop) const {
    constexpr std::size_t kLine = 64 / sizeof(float), kChunk = 256 * kLine;
    for (const Block block : blocks_ | std::views::reverse) {
      for (std::size_t start = 0; start < block.size(); start += kChunk) {
        if (stop()) return;
        // These are real loads, because the processor drops prefetches while the memory is busy.
        const volatile float* values = block.data();
        const std::size_t end = std::min(start + kChunk, block.size());
        for (std::size_t i = start; i < end; i += kLine) static_cast<void>(float{values[i]});
      }
    }
  }

 private:
  // Any more than this would be evicted again before the call used it.
  static constexpr std::size_t kMaxBytes = 16 << 20;
  static constexpr std::size_t kBytesPerNanosecond = 16;

  std::vector<Block> blocks_;
  Clock::duration duration_;
};

}  // namespace fastdt
