#include "engine/health.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <stdexcept>

#include "program/arena.h"

namespace fastdt {

Health::Health(int n_channels, double deadline) : deadline_(deadline) {
  if (!(deadline >= 0)) throw std::invalid_argument("deadline must be a positive time in seconds");
  claim_memory(8. * n_channels);
  out_of_range_by_channel.resize(n_channels);
}

void Health::count_call(Clock::time_point start) {
  const std::uint64_t nanoseconds = std::chrono::nanoseconds(Clock::now() - start).count();
  const std::uint64_t capped = std::min<std::uint64_t>(nanoseconds, (1ull << kMostBits) - 1);
  const int shift = std::max<int>(std::bit_width(capped) - kFineBits - 1, 0);
  if (nanoseconds > longest_) longest_ = nanoseconds;
  buckets_[(shift << kFineBits) + (capped >> shift)] += 1;
  if (deadline_ > 0 && 1e-9 * nanoseconds > deadline_) deadline_misses += 1;
}

void Health::clear() {
  for (Counter* counter :
       {&deadline_misses, &late_prefills, &dropped_frames, &out_of_range, &swaps, &longest_}) {
    *counter = 0;
  }
  for (Counter& counter : out_of_range_by_channel) counter = 0;
  for (Counter& counter : buckets_) counter = 0;
}

std::uint64_t Health::steps() const {
  return std::accumulate(buckets_.begin(), buckets_.end(), std::uint64_t{0});
}

double Health::latency_quantile(double share) const {
  const double rank = std::ceil(share * steps());
  std::uint64_t n_below = 0;
  for (std::uint64_t bucket = 0; bucket < buckets_.size(); ++bucket) {
    if ((n_below += buckets_[bucket]) < rank) continue;
    const int shift = std::max<int>((bucket >> kFineBits) - 1, 0);
    const std::uint64_t end = (bucket - (shift << kFineBits) + 1) << shift;
    return std::min(1e-9 * end, latency_max());
  }
  return latency_max();  // another thread has cleared the buckets meanwhile
}

}  // namespace fastdt
