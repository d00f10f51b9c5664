// Whole episodes in a fixed number of steps, oldest first, with their returns-to-go.
#pragma once

#include "buffer/column.h"
#include "buffer/episodes.h"
#include "buffer/fifo.h"

namespace fastdt::buffer {

struct ReturnRule {
  double discount = 1;
  bool delayed = false;  // an episode's whole reward is paid on its last step
};

struct Episode {
  int64_t start;  // steps added before it, evicted ones included
  int64_t length;
  double total;  // undiscounted return
  uint8_t flags;
};

// Where a saved buffer keeps its steps.
struct StepFiles {
  FileRange frames, actions, rewards;
};

// Not thread-safe, and trusts that episodes have passed `check_episodes`.
class Ring {
 public:
  Ring(const Layout& layout, int64_t capacity, int64_t max_episodes);

  void add(const PackedEpisodes& episodes);
  // Fills an unused ring with the episodes that `table`'s lengths, flags and edges describe.
  void load(const PackedEpisodes& table, const StepFiles& files);
  void set_return_rule(const ReturnRule& rule);
  OwnedEpisodes copy(std::span<const int64_t> indices) const;

  const Layout& layout() const { return layout_; }
  const ReturnRule& return_rule() const { return rule_; }
  int64_t capacity() const { return capacity_; }
  std::span<const Episode> episodes() const { return episodes_.items(); }
  int64_t steps() const { return episodes().empty() ? 0 : end_ - episodes().front().start; }

  // The episode that holds this position, or one that ends less than `kMarkSteps` before it.
  const Episode* episode_near(int64_t position) const {
    const int64_t number = *marks_.at<int64_t>(position / kMarkSteps);
    return episodes().data() + std::max<int64_t>(0, number - evicted_);
  }

  void prefetch_mark(int64_t position) const { prefetch_line(marks_.at(position / kMarkSteps)); }

  // The newest frame of observation `step`, for steps from 1 - frame_stack to the length.
  const std::byte* frame(const Episode& episode, int64_t step) const {
    if (step >= 0 && step < episode.length) return frames_.at(episode.start + step);
    const int64_t edge = layout_.frame_stack - 1 + std::min<int64_t>(step, 0);
    return edges_of(episode) + edge * layout_.frame_bytes();
  }

  const Column& frames() const { return frames_; }
  const Column& actions() const { return actions_; }
  const Column& rewards() const { return rewards_; }
  const Column& returns_to_go() const { return returns_to_go_; }

 private:
  static constexpr int64_t kMarkSteps = 64;

  const std::byte* edges_of(const Episode& episode) const {
    return edges_.items().data() + (&episode - episodes().data()) * layout_.observation_bytes();
  }
  void reserve(const PackedEpisodes& table);
  void close_episode(const PackedEpisodes& table, int64_t index);
  void write_returns(const Episode& episode);

  Layout layout_;
  int64_t capacity_, max_episodes_;
  ReturnRule rule_;
  Column frames_, actions_, rewards_, returns_to_go_;
  Fifo<Episode> episodes_;
  Fifo<std::byte> edges_;
  // An index for episode_near(). It holds the episode's number at every `kMarkSteps`th position.
  Column marks_;
  int64_t end_ = 0;      // steps ever added
  int64_t evicted_ = 0;  // episodes
};

}  // namespace fastdt::buffer
