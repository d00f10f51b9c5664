// Choosing a batch's windows and their hindsight goals.
#pragma once

#include "buffer/request.h"
#include "buffer/ring.h"

namespace fastdt::buffer {

struct Window {
  const Episode* episode;
  int64_t first, steps;
  int64_t end;       // where the episode ends, which relabelling can move
  int64_t deadline;  // horizons count the steps up to here
  int64_t goal;      // the observation whose achieved goal becomes the desired one, or -1
  bool terminated;   // how the episode ends at `end`
};

// The same seed and episodes give the same windows, wherever in the ring the episodes lie.
std::vector<Window> draw_windows(const Ring& ring, const Request& request, uint64_t seed);

}  // namespace fastdt::buffer
