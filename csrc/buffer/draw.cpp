#include "buffer/draw.h"

#include "buffer/random.h"

namespace fastdt::buffer {
namespace {

constexpr int kMaxAttempts = 100'000;

// Without its final observation an episode's last step has no outcome. That makes it useless
// for relabelling, and as a transition unless nothing is bootstrapped from it.
int64_t usable_steps(const Episode& episode, bool transitions, bool relabelled) {
  const bool needs_outcome = relabelled || (transitions && !(episode.flags & kTerminated));
  return episode.length - (needs_outcome && !(episode.flags & kHasFinal));
}

// Draws a position in the ring or, if all episodes are equally likely, the index of an episode.
int64_t draw_index(const Ring& ring, const Request& request, Random& random) {
  if (!request.by_length) return random.below(std::ssize(ring.episodes()));
  return ring.episodes().front().start + random.below(ring.steps());
}

const Episode* episode_near(const Ring& ring, const Request& request, int64_t index) {
  return request.by_length ? ring.episode_near(index) : &ring.episodes()[index];
}

// The position of a row's given step. It is read once, since another thread could change it.
int64_t given_index(const Ring& ring, const Request& request, size_t row) {
  const int64_t step = request.given_steps[row];
  if (step < 0 || step >= ring.steps()) refuse("there is no step ", step, " among ", ring.steps());
  return ring.episodes().front().start + step;
}

// Returns a window of one step. If `index` leads to no usable step, another is drawn. A given step
// is kept, and is not relabelled if it has no outcome.
Window draw_step(const Ring& ring, const Request& request, int64_t index, bool& relabelled,
                 Random& random) {
  for (int attempt = 0; attempt < kMaxAttempts; ++attempt) {
    if (attempt > 0) index = draw_index(ring, request, random);
    const Episode* found = episode_near(ring, request, index);
    if (request.by_length) {
      found += found->start + found->length <= index;  // the usual case, with no branch
      while (found->start + found->length <= index) ++found;
    }
    const Episode& episode = *found;
    const int64_t usable = usable_steps(episode, request.transitions, relabelled);
    const int64_t step = request.by_length ? index - episode.start : random.below(usable);
    if (step >= usable && request.given_steps.empty()) continue;
    relabelled &= step < usable;
    const int64_t end = relabelled ? usable : episode.length;
    const bool terminated = (episode.flags & kTerminated) && end == episode.length;
    return {&episode, step, 1, end, end, -1, terminated};
  }
  refuse(
      "no step with a known next observation was found: the episodes have one step each and "
      "no final observation");
}

void widen(Window& window, const Request& request) {
  const int64_t step = window.first, context = request.context;
  if (request.anchor == Anchor::kEnd) window.first = std::max<int64_t>(0, step + 1 - context);
  if (request.anchor == Anchor::kFull) {
    window.first = std::max<int64_t>(0, std::min(step, window.end - context));
  }
  const int64_t limit = request.anchor == Anchor::kEnd ? step + 1 : window.end;
  window.steps = std::min(context, limit - window.first);
}

// Goals are outcomes of steps, so the first observation is never one and the final one can be.
void draw_goal(Window& window, GoalStrategy strategy, Random& random) {
  const int64_t after = window.first + window.steps;
  const int64_t earliest = strategy == GoalStrategy::kFinal    ? window.end
                           : strategy == GoalStrategy::kFuture ? after
                                                               : 1;
  window.goal = earliest + random.below(window.end - earliest + 1);
  if (window.goal >= after) window.deadline = window.goal;
}

}  // namespace

std::vector<Window> draw_windows(const Ring& ring, const Request& request, uint64_t seed) {
  if (ring.episodes().empty()) refuse("the buffer holds no finished episode to sample");
  const bool is_given = !request.given_steps.empty();
  if (is_given && (!request.by_length || request.transitions ||
                   std::ssize(request.given_steps) != request.batch_size)) {
    refuse("given steps are for windows, one for each row, and leave nothing to weight");
  }
  Random random(seed);
  // The work is done in three loops, so that the cache misses of all rows overlap.
  std::vector<int64_t> indices(request.batch_size);
  for (size_t row = 0; int64_t& index : indices) {
    index = is_given ? given_index(ring, request, row++) : draw_index(ring, request, random);
    if (request.by_length) ring.prefetch_mark(index);
  }
  for (const int64_t index : indices) {
    const Episode* episode = episode_near(ring, request, index);
    prefetch_line(episode), prefetch_line(episode + 1);
  }
  std::vector<Window> windows;
  windows.reserve(request.batch_size);
  for (const int64_t index : indices) {
    bool relabelled = request.hindsight && random.chance(request.hindsight->probability);
    Window& window = windows.emplace_back(draw_step(ring, request, index, relabelled, random));
    widen(window, request);
    if (relabelled) draw_goal(window, request.hindsight->strategy, random);
    if (request.max_horizon > 0) {
      window.deadline = window.first + window.steps + random.below(request.max_horizon);
    }
  }
  return windows;
}

}  // namespace fastdt::buffer
